"""A base for watching the operations that torch runs."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class OperationMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports the compiler, which takes over a second.
        return False


def name_of(operation: Any) -> str:
    """Such as "add" for each of aten's `add`, `add_` and `_add`."""
    return str(operation.overloadpacket.__name__).strip("_")
