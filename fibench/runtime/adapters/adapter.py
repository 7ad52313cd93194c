"""The wrapper that replaces a library's function, and what the libraries' adapters share."""

import re
import threading
from collections.abc import Callable
from functools import update_wrapper, wraps
from pkgutil import resolve_name
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack, has_torch_function
from torch.utils._device import DeviceContext

from fibench.inputs.tensors import is_plain
from fibench.runtime.apply.selection import Explanation
from fibench.runtime.definitions import Baseline, DefinitionQuery
from fibench.runtime.dispatch import Binding, Dispatcher, declined
from fibench.runtime.session import active, lock
from fibench.runtime.signature import DECLINED, Arguments, Mismatch

explainers: "WeakKeyDictionary[Callable[..., Any], Callable[..., Explanation]]" = (
    WeakKeyDictionary()
)
"""For each decorated or adapted function, what `explain` calls with its arguments."""


class _Thread(threading.local):
    is_dispatching = False
    """A solution may call the very function that it replaces."""


_thread = _Thread()


class Adapter(NamedTuple):
    """Maps the calls of one library function to a definition's."""

    places: tuple[str, ...]
    """Each dotted name that the function has."""
    route: Callable[..., tuple[Dispatcher, Arguments]]
    """Takes the function's arguments. Raises Mismatch for a call that no family computes."""
    deliver: Callable[..., Any] | None = None
    """Takes a solution's result and then the function's arguments, and gives its result."""

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        places, route, deliver = self
        name = re.sub(r"^([a-z]+\.)+", "", places[0])  # Without its module.
        is_torch = places[0].startswith("torch.")

        @wraps(original)
        def adapted(*args: Any, **kwargs: Any) -> Any:
            # The compiler fuses these calls itself, and an opaque one would stand in its way.
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            values = (*args, *kwargs.values()) if kwargs else args
            if is_torch and has_torch_function(values) and _is_intercepted(values):
                return _unpatched(name, original, args, kwargs)
            if not active.is_on or _thread.is_dispatching:
                return original(*args, **kwargs)
            _thread.is_dispatching = True
            try:
                dispatcher, values = route(*args, **kwargs)
            except Exception:
                # If the call is wrong, the library says so in its own words.
                result = DECLINED
            else:
                result = dispatcher.dispatch(values)
            finally:
                _thread.is_dispatching = False
            if result is DECLINED:
                return original(*args, **kwargs)
            return deliver(result, *args, **kwargs) if deliver else result

        def explain(*args: Any, **kwargs: Any) -> Explanation:
            try:
                dispatcher, values = route(*args, **kwargs)
            except Exception as error:
                return declined(name, error)
            return dispatcher.explain(values)

        explainers[original] = explainers[adapted] = explain
        return _as_torch_function(adapted, original) if is_torch else adapted


def _as_torch_function(
    adapted: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """A callable that equals the original, since tensor subclasses look functions up in tables."""

    class Adapted:
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return adapted(*args, **kwargs)

        def __eq__(self, other: object) -> bool:
            return other is self or other is original

        def __hash__(self) -> int:
            return hash(original)

        def __reduce__(self) -> tuple[Any, ...]:
            return resolve_name, (f"torch.nn.functional:{original.__name__}",)

    function = update_wrapper(Adapted(), original)
    torch.jit._builtins._register_builtin(function, f"aten::{original.__name__}")
    return function


def _is_intercepted(values: Arguments) -> bool:
    """Whether a subclass or a mode takes over the call. A default device does not."""
    modes = _get_current_function_mode_stack()
    return not all(isinstance(mode, DeviceContext) for mode in modes) or any(
        hasattr(value, "__torch_function__") and not is_plain(value) for value in values
    )


def _unpatched(
    name: str, original: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]
) -> Any:
    """Calls the original with its name restored, since a subclass may test `func is F.linear`."""
    names = vars(torch.nn.functional)
    with lock:
        patched = names[name]
        names[name] = original if patched == original else patched
    try:
        return original(*args, **kwargs)
    finally:
        with lock:
            if patched is not original and active.is_on:
                names[name] = patched


def definition_query(
    family: str, like: Tensor, baseline: Baseline | None = None, /, **constants: Any
) -> DefinitionQuery:
    dtype = str(like.dtype).removeprefix("torch.")
    return DefinitionQuery(family, tuple(constants.items()), dtype, baseline)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1]).contiguous()


def bind_norm(
    rows: Tensor, weight: Tensor, eps: float, *, baseline: Baseline | None = None
) -> Binding:
    if weight.dim() != 1 or not rows.dim() or not rows.numel():
        raise Mismatch("it is empty, or normalises over several dimensions")
    return Binding(
        definition_query("rmsnorm", rows, baseline, hidden_size=len(weight), eps=eps),
        inputs=lambda rows, weight, _: (as_rows(rows), weight),
        finish=lambda output, rows, *_: output.view(rows.shape),
    )
