"""What takes the place of a library's function."""

import threading
from collections.abc import Callable
from functools import update_wrapper, wraps
from pkgutil import resolve_name
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack, has_torch_function
from torch.utils._device import DeviceContext

from fibench.inputs.tensors import is_plain
from fibench.runtime.calls import DECLINED, Mismatch
from fibench.runtime.choosing import Explanation
from fibench.runtime.dispatch import Arguments, Site
from fibench.runtime.switch import active, lock

explainers: "WeakKeyDictionary[Callable[..., Any], Callable[..., Explanation]]" = (
    WeakKeyDictionary()
)
"""For each decorated or adapted function, what `explain` calls with its arguments."""


class _Thread(threading.local):
    is_dispatching = False
    """A solution may call the very function that it replaces."""


_thread = _Thread()


class Adapter(NamedTuple):
    places: tuple[str, ...]
    """Each name of the function, as `module:attribute` or `module:class.attribute`."""
    route: Callable[..., tuple[Site, Arguments]]
    """Takes the function's arguments. Raises Mismatch for a call that no family computes."""
    deliver: Callable[..., Any] | None = None
    """Takes a solution's result and then the function's arguments, and gives its result."""

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        places, route, deliver = self
        name = places[0].partition(":")[2]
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
                site, values = route(*args, **kwargs)
            except Exception:
                # If the call is wrong, the library says so in its own words.
                result = DECLINED
            else:
                result = site.dispatch(values)
            finally:
                _thread.is_dispatching = False
            if result is DECLINED:
                return original(*args, **kwargs)
            return deliver(result, *args, **kwargs) if deliver else result

        def explain(*args: Any, **kwargs: Any) -> Explanation:
            try:
                site, values = route(*args, **kwargs)
            except Mismatch as mismatch:
                return Explanation(name, str(mismatch))
            except Exception as error:
                return Explanation(name, f"the adapter does not take these arguments: {error!r}")
            return site.explain(values)

        explainers[original] = explainers[adapted] = explain
        return _as_torch_function(adapted, original) if is_torch else adapted


def _as_torch_function(
    adapted: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """Equal to the original, since tensor subclasses keep tables of torch's functions."""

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
    """A default device is a mode too, but changes none of these functions."""
    modes = _get_current_function_mode_stack()
    return not all(isinstance(mode, DeviceContext) for mode in modes) or any(
        hasattr(value, "__torch_function__") and not is_plain(value) for value in values
    )


def _unpatched(
    name: str, original: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]
) -> Any:
    """A subclass or a mode may ask whether the function that it is told of `is F.linear`."""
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
