"""Evaluates on a `fibench serve`, and gives the results that a local evaluator would."""

import math
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import orjson

from fibench.dataset.packing import load_solution
from fibench.errors import FibenchError
from fibench.evaluation.evaluator import Results
from fibench.evaluation.messages import Skip
from fibench.schema import Solution, Trace
from fibench.serve import TOKEN_VARIABLE, checked_token
from fibench.serve.models import Receipt

T = TypeVar("T")
Body = TypeVar("Body", Receipt, Solution)

# Long enough for a server to be started again.
_RECONNECT_S = 120
_PAUSE_S = 1.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class _Busy(Exception):
    """The server's queue is full, so the request has to be repeated."""


class Client:
    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        on_notice: Callable[[str], None] = warnings.warn,
    ) -> None:
        """The default token is `$FIBENCH_TOKEN`."""
        token = checked_token(token or os.environ.get(TOKEN_VARIABLE, ""))
        try:
            self._url = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise FibenchError(f"{url!r} is not a URL: {error}") from None
        self._http = httpx.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx.Timeout(60, connect=10),
            # Loading certificates takes longer than a whole request.
            verify=self._url.scheme == "https",
            # A proxy cannot reach this machine's loopback, and must not see the token.
            trust_env=self._url.host not in _LOOPBACK,
        )
        self._on_notice, self._last_reply_at = on_notice, -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def find_solution(self, given: str, definition: str | None) -> Solution:
        """Takes a local path, or else the name of a solution that the server has."""
        if os.path.exists(given) or os.sep in given:
            return load_solution(Path(given), default_definition=definition)
        return self._request(Solution, "GET", f"/solutions/{quote(given, safe='')}")

    def evaluate(
        self,
        solutions: Iterable[Solution],
        workloads: Iterable[str] | None = None,
        *,
        seed: int | None = None,
        save: bool = True,
        on_progress: Callable[[Results], None] = lambda _: None,
        **settings: Any,
    ) -> Results:
        """Traces have the server's name for each solution. An interruption cancels the tasks."""
        asked = {
            "workloads": list(workloads or ()),
            "settings": settings,
            "seed": seed,
            "save": save,
        }
        open_ids: list[str] = []
        results = Results(seed or 0, 0, [])
        try:
            for solution in {(one.name, one.hash): one for one in solutions}.values():
                body = asked | {"solution": solution.to_dict()}
                headers = {"Idempotency-Key": uuid.uuid4().hex}
                receipt = self._request(Receipt, "POST", "/evaluate", json=body, headers=headers)
                open_ids.append(receipt.task_id)
                if save and not receipt.will_be_saved:
                    self._on_notice(f"the server will not save the traces of {solution.name}")
            count = len(open_ids)
            while open_ids:
                self._follow(open_ids[0], count, results, on_progress)
                del open_ids[0]
        finally:
            with suppress(httpx.HTTPError):
                for id in reversed(open_ids):
                    self._http.delete(f"/tasks/{id}", timeout=2)
        return results

    def _follow(
        self, id: str, count: int, results: Results, on_progress: Callable[[Results], None]
    ) -> None:
        earlier = len(results)

        def listen() -> dict[str, Any]:
            with self._http.stream("GET", f"/tasks/{id}/events") as response:
                self._check(response)
                for task in map(orjson.loads, _event_data(response)):
                    self._last_reply_at = time.monotonic()
                    traces = list(map(Trace.model_validate, task["traces"] or ()))
                    results[earlier + task.get("finished", len(traces)) - len(traces) :] = traces
                    results.total = count * task["total"]
                    on_progress(results)
                    if "finished" not in task:
                        return dict(task)
            raise httpx.ReadError("the server closed the connection")

        task = self._retry(listen)
        skips = [Skip(**fields) for fields in task["skipped"]]
        if task["error"] and all(skip.cause != task["error"] for skip in skips):
            skips.append(Skip(task["solution"], [], task["error"], is_fault=True))
        results.skipped += [skip for skip in skips if skip not in results.skipped]

    def _request(self, reply: type[Body], method: str, path: str, **options: Any) -> Body:
        def attempt() -> Body:
            response = self._http.request(method, path, **options)
            self._check(response)
            return reply.model_validate_json(response.content)

        return self._retry(attempt)

    def _retry(self, attempt: Callable[[], T]) -> T:
        """Waits out a full queue, and a restart of a server that has answered before."""
        told = None
        while True:
            try:
                return attempt()
            except _Busy as busy:
                cause = str(busy)
            except httpx.TransportError as error:
                cause = f"cannot reach {self._url}"
                if time.monotonic() > self._last_reply_at + _RECONNECT_S:
                    raise FibenchError(f"{cause}: {error}") from None
            except ValueError:
                raise FibenchError(f"{self._url} does not answer as `fibench serve` does") from None
            if cause != told:
                self._on_notice(f"{cause}; trying again")
            told = cause
            time.sleep(_PAUSE_S)

    def _check(self, response: httpx.Response) -> None:
        if response.status_code in (502, 504):
            raise httpx.ReadError(response.reason_phrase)
        self._last_reply_at = time.monotonic()
        if response.is_success:
            return
        try:
            detail = orjson.loads(response.read())["detail"]
        except (ValueError, LookupError, TypeError):
            detail = f"{response.status_code} {response.reason_phrase}"
        if response.status_code == 429:
            raise _Busy(detail)
        if response.status_code == 401:
            raise FibenchError(f"{self._url} refuses the token; check {TOKEN_VARIABLE}")
        raise FibenchError(f"{self._url} says: {detail}")


def _event_data(response: httpx.Response) -> Iterator[bytes]:
    """Splits at newlines only. httpx also splits at Unicode's separators, which a log may hold."""
    unended: list[bytes] = []
    for chunk in response.iter_bytes():
        first, *others = chunk.split(b"\n")
        unended.append(first)
        for start in others:
            line, unended = b"".join(unended), [start]
            if line.startswith(b"data: "):
                yield line.removeprefix(b"data: ")
