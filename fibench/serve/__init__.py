"""Evaluates solutions for others, over HTTP.

A request passes `auth` and `routes` to `service`, which puts a task in `task_queue`. `fair_share`
picks the next tasks, `batch` evaluates them, and `store` keeps them on the disk. `client` is the
other end, and needs neither FastAPI nor torch.
"""

from fibench.errors import FibenchError

TOKEN_VARIABLE = "FIBENCH_TOKEN"


def checked_token(token: str) -> str:
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise FibenchError(f"set {TOKEN_VARIABLE} to the server's token, in printable ASCII")
    return token
