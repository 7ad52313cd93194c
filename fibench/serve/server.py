"""Opens the store and the socket, and runs the HTTP server."""

import signal
import socket
from collections.abc import Callable
from contextlib import closing

import uvicorn

from fibench.errors import FibenchError
from fibench.evaluation.config import check_config
from fibench.evaluation.evaluator import Evaluator
from fibench.serve.policy import Policy
from fibench.serve.routes import make_app
from fibench.serve.service import Service
from fibench.serve.store import Store

_GRACE_S = 3


class _Server(uvicorn.Server):
    service: Service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that wait for a task are answered first, or uvicorn would wait for them."""
        self.service.begin_closing()
        await super().shutdown(sockets)


def serve(
    evaluator: Evaluator,
    policy: Policy,
    address: tuple[str, int],
    token: str,
    on_ready: Callable[[str], None],
    on_notice: Callable[[str], None],
) -> None:
    """Runs until a signal or `/shutdown`. `on_ready` gets the URL once a device is warm."""

    def stop() -> None:
        server.should_exit = True

    # A faulty config must stop the server here, and not fail the tasks that are waiting.
    if policy.config:
        check_config(policy.config, evaluator.dataset)
    for problem in evaluator.dataset.new_problems():
        on_notice(problem)
    with (
        closing(Store(evaluator.dataset.root)) as store,
        _listen(*address) as listener,
        closing(Service(evaluator, store, policy, on_notice)) as service,
    ):
        config = uvicorn.Config(
            make_app(service, token, stop),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            # A client must not choose the address by which its share is counted.
            proxy_headers=False,
            timeout_graceful_shutdown=_GRACE_S,
        )
        server = _Server(config)
        server.service = service
        _ = evaluator.environment
        host, port = listener.getsockname()[:2]
        on_ready(f"http://{f'[{host}]' if ':' in host else host}:{port}")
        # uvicorn raises the signal again once it has stopped, which would skip the closing above.
        signal.signal(signal.SIGTERM, lambda *_: stop())
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise FibenchError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit it. Without it, each reply's body comes 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
