"""The hot path. Each shape of call is resolved once, and afterwards only recognised."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from fibench.inputs.tensors import is_plain
from fibench.runtime.applier import Applier
from fibench.runtime.calls import DECLINED, Mismatch, is_capturing, match, warn_once
from fibench.runtime.choosing import Explanation
from fibench.runtime.launching import Launch
from fibench.runtime.shelf import Wanted
from fibench.runtime.switch import active, lock, on_change
from fibench.runtime.tracer import Tracer

_MAX_SHAPES = 4096
_MAX_LAYOUTS = 16

Arguments = tuple[Any, ...]


class Binding(NamedTuple):
    """How a function's arguments and result correspond to a definition's."""

    target: str | Wanted
    inputs: Callable[..., Arguments] | None = None
    finish: Callable[..., Any] | None = None
    """With `inputs` only. Takes the solution's result, and then the function's arguments."""
    owns_structure: bool = False
    """The adapter made the structure tensors, so nothing changes them unseen."""


class _Route:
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
        self.launch: Launch | None = None
        self.definition, self.solution, self.can_retry = "", "", True

    def fits(self, args: Arguments) -> bool:
        return args[self.tail] in self.scalars and self.check(*args[self.head])


_sites: list["Site"] = []


class Site:
    """A function that is traced and applied. `bind` takes its arguments, or raises Mismatch."""

    _last: _Route

    def __init__(
        self, name: str, bind: Callable[..., Binding], *, telling: int = 0, is_adapter: bool = False
    ) -> None:
        """The shape of the argument at `telling` is the best clue to which call this is."""
        self._name, self._bind, self._telling, self._is_adapter = name, bind, telling, is_adapter
        self.forget()
        _sites.append(self)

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
                route = self._last = self._recent[args[self._telling].shape]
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
        if (launch := route.launch) is None or forward_ad._current_level >= 0:
            return DECLINED
        try:
            del launch.gate.is_open
        except AttributeError:
            if not launch.gate.wait_to_enter():
                return DECLINED
        try:
            if route.inputs is None:
                return launch.run(*args)
            result = launch.run(*route.inputs(*args))
        except Exception as error:
            # The original function cannot start again from inputs that are half updated.
            if not route.can_retry:
                raise
            if active.applier and not isinstance(error, torch.OutOfMemoryError):
                active.applier.give_up(route.definition, route.solution, error)
                _forget_routes()
            return DECLINED
        finally:
            launch.gate.is_open = True
        return route.finish(result, *args) if route.finish and result is not DECLINED else result

    def explain(self, args: Arguments) -> Explanation:
        name = self._name
        try:
            if not (applier := active.applier):
                raise Mismatch("apply is not enabled")
            binding = self._bind(*args)
            entry = applier.shelf.find(binding.target)
            name, values = entry.definition.name, binding.inputs(*args) if binding.inputs else args
            call = match(entry.ruled, values)
            return applier.explain(entry, call, values, owns_structure=binding.owns_structure)
        except Mismatch as mismatch:
            return Explanation(name, str(mismatch))
        except Exception as error:
            return Explanation(name, f"it is left to the original function: {error!r}")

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
        if len(args) > self._telling and isinstance(args[self._telling], Tensor):
            self._recent[args[self._telling].shape] = route
        self._last = route
        return route

    def _resolve(self, args: Arguments) -> _Route:
        route = _Route(args)
        # Whoever is recording torch's operations would miss a solution's.
        if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
            return route
        for session in (active.tracer, active.applier):
            try:
                if session and (session.uses_adapters or not self._is_adapter):
                    _prepare(route, session, self._bind(*args), args)
            except Mismatch as mismatch:
                if isinstance(session, Applier):
                    session.history.append(Explanation(self._name, str(mismatch)))
                elif not self._is_adapter:
                    warn_once(f"a call of {self._name} is not recorded: {mismatch}")
            except Exception as error:
                warn_once(f"{self._name} is left to the original function: {error!r}")
        return route


def _prepare(route: _Route, session: Tracer | Applier, binding: Binding, args: Arguments) -> None:
    entry, inputs = session.shelf.find(binding.target), binding.inputs
    values = inputs(*args) if inputs else args
    call = match(entry.ruled, values)
    if isinstance(session, Tracer):
        route.record = session.recorder(entry, call, inputs)
    elif chosen := session.launch(entry, call, values, owns_structure=binding.owns_structure):
        route.launch, route.solution = chosen
        route.definition, route.inputs, route.finish = entry.definition.name, inputs, binding.finish
        route.can_retry = not any(spec.in_place for spec in entry.ruled.inputs.values())


def _guard(args: Arguments) -> Callable[..., bool]:
    """Whether other arguments are like these.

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
    for site in _sites:
        site.forget()


on_change.append(_forget_routes)
