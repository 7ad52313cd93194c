"""The serving process, from its socket to its end."""

import signal
import socket
from collections.abc import Callable
from contextlib import closing

import uvicorn

from fibench.errors import FibenchError
from fibench.evaluation.config import check_config
from fibench.evaluation.evaluator import Evaluator
from fibench.serve.app import make_app
from fibench.serve.ledger import Ledger
from fibench.serve.service import Service
from fibench.serve.store import Store
from fibench.serve.terms import Rules

_GRACE_S = 3


class _Server(uvicorn.Server):
    service: Service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that wait for a task are answered first, or uvicorn would wait for them."""
        self.service.begin_closing()
        await super().shutdown(sockets)


def serve(
    evaluator: Evaluator,
    rules: Rules,
    *,
    host: str,
    port: int,
    token: str,
    max_body_bytes: int,
    max_queue: int,
    on_ready: Callable[[str], None],
    on_notice: Callable[[str], None],
) -> None:
    """Until a signal or `/shutdown`. `on_ready` gets the URL once a device is warm."""

    def stop() -> None:
        server.should_exit = True

    # A fault in the config is the owner's to see, and must fail no task that is waiting.
    if rules.config:
        check_config(rules.config, evaluator.dataset)
    for problem in evaluator.dataset.new_problems():
        on_notice(problem)
    with (
        closing(Store(evaluator.dataset.root)) as store,
        _listen(host, port) as listener,
        closing(
            Service(evaluator, Ledger(store, max_queue, on_notice), rules, on_notice)
        ) as service,
    ):
        app = make_app(service, token, max_body_bytes, stop)
        config = uvicorn.Config(
            app,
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
        address, port = listener.getsockname()[:2]
        on_ready(f"http://{f'[{address}]' if ':' in address else address}:{port}")
        # uvicorn raises the signal again once it has stopped, which would skip the closing above.
        signal.signal(signal.SIGTERM, lambda *_: stop())
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise FibenchError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit it. Without it, the body of each reply waits 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
