"""Refuses a request without the token, or with too large a body, before any of it is parsed."""

import base64
import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class AuthMiddleware:
    def __init__(self, app: ASGIApp, token: str, max_body_bytes: int) -> None:
        self._app, self._token, self._most = app, token.encode(), max_body_bytes
        self._too_large = f"the body is larger than the limit of {max_body_bytes / 2**20:g} MiB"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received = Headers(scope=scope), 0

        async def counted() -> Message:
            """A chunked body declares no length."""
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._most:
                raise HTTPException(413, self._too_large)
            return message

        app: ASGIApp = self._app
        is_get = scope["method"] == "GET"
        if not (is_get and scope["path"] == "/health") and not self._is_authorized(headers, is_get):
            detail = "send the server's token as `Authorization: Bearer TOKEN`"
            is_browser = is_get and "text/html" in headers.get("accept", "")
            challenge = (
                'Basic realm="fibench: the password is the token"' if is_browser else "Bearer"
            )
            app = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": challenge})
        elif int(headers.get("content-length", 0)) > self._most:
            app = JSONResponse({"detail": self._too_large}, 413)
        await app(scope, counted, send)

    def _is_authorized(self, headers: Headers, is_get: bool) -> bool:
        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        # A browser adds a password to the requests of other sites too, so it may only read.
        if scheme.lower() == b"basic" and is_get:
            try:
                given = base64.b64decode(given).partition(b":")[2]
            except ValueError:
                return False
        elif scheme.lower() != b"bearer":
            return False
        return hmac.compare_digest(given.strip(), self._token)
