"""The hot path: resolves each shape of call once, and afterwards only recognises it."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from fibench.inputs.tensors import is_plain
from fibench.runtime.apply.applier import Applier
from fibench.runtime.apply.launcher import Launcher
from fibench.runtime.apply.selection import Explanation
from fibench.runtime.definitions import BoundCall, DefinitionQuery
from fibench.runtime.host import is_capturing, warn_once
from fibench.runtime.session import Session, lock, on_change
from fibench.runtime.signature import DECLINED, Arguments, Mismatch, match
from fibench.runtime.tracing.tracer import Tracer

_MAX_SHAPES = 4096
_MAX_LAYOUTS = 16


class Binding(NamedTuple):
    """How a function's arguments and result correspond to a definition's."""

    target: str | DefinitionQuery
    inputs: Callable[..., Arguments] | None = None
    finish: Callable[..., Any] | None = None
    """With `inputs` only. Takes the solution's result, and then the function's arguments."""
    owns_structure: bool = False

    def bind(self, session: Session, args: Arguments) -> BoundCall:
        entry, values = session.index.find(self.target), self.inputs(*args) if self.inputs else args
        return BoundCall(entry, match(entry.with_rules, values), values, self.owns_structure)


class _Route:
    """How to recognise one shape of call, and what to do with it."""

    def __init__(self, args: Arguments) -> None:
        count = len(args) - len([*takewhile(lambda arg: not isinstance(arg, Tensor), args[::-1])])
        self.head, self.tail = slice(count - len(args) or None), slice(count, None)
        self.scalars, self.has_scalars = {args[count:]}, count < len(args)
        """Scalars mostly come last. They are looked up, as `==` takes a tensor for its value."""
        self.only_scalar = args[-1] if count + 1 == len(args) else object()
        self.check, self.grad_mode = _guard(args[:count]), is_grad_enabled()
        self.default_dtype = get_default_dtype()
        self.sees_gradients = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        self.inputs: Callable[..., Arguments] | None = None
        self.finish: Callable[..., Any] | None = None
        self.record: Callable[[Sequence[Any]], None] | None = None
        self.launcher: Launcher | None = None

    def fits(self, args: Arguments) -> bool:
        return args[self.tail] in self.scalars and self.check(*args[self.head])


_dispatchers: list["Dispatcher"] = []


class Dispatcher:
    """Traces and applies one function. `bind` takes its arguments, and may raise Mismatch."""

    _last: _Route

    def __init__(
        self,
        name: str,
        bind: Callable[..., Binding],
        *,
        key_argument: int = 0,
        is_adapter: bool = False,
    ) -> None:
        """Recent routes are looked up by the shape of the argument at index `key_argument`."""
        self._name, self._bind, self._key_argument, self._is_adapter = (
            name,
            bind,
            key_argument,
            is_adapter,
        )
        self.forget()
        _dispatchers.append(self)

    def dispatch(self, args: Arguments) -> Any:
        """The result of the best solution, or DECLINED."""
        route = self._last
        try:
            # `fits`, without the cost of calling it.
            if route.has_scalars:
                is_same = args[-1] is route.only_scalar or args[route.tail] in route.scalars
                is_known = is_same and route.check(*args[route.head])
            else:
                is_known = route.check(*args)
            if not is_known:
                route = self._last = self._recent[args[self._key_argument].shape]
                is_known = route.fits(args)
        except Exception:
            is_known = False
        if (
            not is_known
            or route.default_dtype is not get_default_dtype()
            or (route.sees_gradients and route.grad_mode is not is_grad_enabled())
        ):
            if not (found := self._find(args)):
                return DECLINED
            route = found
        if route.record is not None:
            route.record(args)
        # A tangent is invisible to the guard, and a kernel would drop it.
        if (launcher := route.launcher) is None or forward_ad._current_level >= 0:
            return DECLINED
        try:
            del launcher.lock.is_free
        except AttributeError:
            if not launcher.lock.wait():
                return DECLINED
        try:
            if route.inputs is None:
                return launcher.run(*args)
            result = launcher.run(*route.inputs(*args))
        except Exception as error:
            # The original function cannot start again from inputs that are half updated.
            if not launcher.can_retry:
                raise
            if (applier := Applier.current()) and not isinstance(error, torch.OutOfMemoryError):
                applier.disable(launcher.definition, launcher.solution, error)
                _forget_routes()
            return DECLINED
        finally:
            launcher.lock.is_free = True
        return route.finish(result, *args) if route.finish and result is not DECLINED else result

    def explain(self, args: Arguments) -> Explanation:
        if not (applier := Applier.current()):
            return Explanation(self._name, "apply is not enabled")
        name = self._name
        try:
            binding = self._bind(*args)
            name = applier.index.find(binding.target).definition.name
            return applier.explain(binding.bind(applier, args))
        except Exception as error:
            return declined(name, error)

    def forget(self) -> None:
        self._last = _Route(())
        self._recent: dict[Any, _Route] = {}
        self._routes: dict[Arguments, list[_Route]] = {}

    def _find(self, args: Arguments) -> _Route | None:
        if not all(is_plain(arg) or isinstance(arg, int | float | None) for arg in args):
            return None
        key = (is_grad_enabled(), get_default_dtype(), *(getattr(a, "shape", a) for a in args))
        route = next((known for known in self._routes.get(key, ()) if known.fits(args)), None)
        if not route:
            with lock:
                route = self._resolve(args)
                # During a capture nothing is built, and what is computed has no values yet.
                if is_capturing():
                    return route
                if len(self._routes) >= _MAX_SHAPES:
                    self.forget()
                self._routes[key] = [route, *self._routes.get(key, ())][:_MAX_LAYOUTS]
        if len(args) > self._key_argument and isinstance(args[self._key_argument], Tensor):
            self._recent[args[self._key_argument].shape] = route
        self._last = route
        return route

    def _resolve(self, args: Arguments) -> _Route:
        route = _Route(args)
        # Whoever is recording torch's operations would miss a solution's.
        if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
            return route
        for session in (Tracer.current(), Applier.current()):
            if not session or (self._is_adapter and not session.uses_adapters):
                continue
            try:
                binding = self._bind(*args)
                route.inputs, route.finish = binding.inputs, binding.finish
                if isinstance(session, Tracer):
                    route.record = session.recorder(binding.bind(session, args), binding.inputs)
                else:
                    route.launcher = session.launcher(binding.bind(session, args))
            except Mismatch as mismatch:
                if isinstance(session, Applier):
                    session.history.append(Explanation(self._name, str(mismatch)))
                elif not self._is_adapter:
                    warn_once(f"a call of {self._name} is not recorded: {mismatch}")
            except Exception as error:
                warn_once(f"{self._name} is left to the original function: {error!r}")
        return route


def declined(name: str, error: Exception) -> Explanation:
    """Any error on the way to a solution leaves the call to the original function."""
    reason = f"fibench does not take these arguments: {error!r}"
    return Explanation(name, str(error) if isinstance(error, Mismatch) else reason)


def _guard(args: Arguments) -> Callable[..., bool]:
    """A function that checks whether other arguments are like these.

    torch.compile's guard compares each tensor's type, dtype, device, sizes, strides and
    `requires_grad`, and modes such as autocast, in less time than Python takes to read two sizes.
    """
    # It takes no tensor twice, so a repeated one is compared with its first place.
    first = {id(arg): i for i, arg in reversed([*enumerate(args)]) if isinstance(arg, Tensor)}
    places = sorted(first.values())
    check: Callable[..., bool] = TensorGuards(
        *(args[index] for index in places), dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    if len(places) == (length := len(args)):
        return check
    scalars = [(i, {arg}) for i, arg in enumerate(args) if not isinstance(arg, Tensor)]
    repeats = [(i, first[id(arg)]) for i, arg in enumerate(args) if id(arg) in first]
    return lambda *other: (
        len(other) == length
        and all(other[index] in scalar for index, scalar in scalars)
        and all(other[index] is other[earlier] for index, earlier in repeats)
        and check(*(other[index] for index in places))
    )


def _forget_routes() -> None:
    for dispatcher in _dispatchers:
        dispatcher.forget()


on_change.append(_forget_routes)
