"""The public functions of tracing and applying."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from itertools import count
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, overload

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fibench.dataset import Dataset
from fibench.dataset.dataset import is_dataset
from fibench.errors import FibenchError
from fibench.runtime.adapters.adapter import explainers
from fibench.runtime.adapters.patching import follow_sessions
from fibench.runtime.apply import torch_compile
from fibench.runtime.apply.applier import Applier
from fibench.runtime.apply.selection import Explanation
from fibench.runtime.config import (
    ApplyConfig,
    ApplyConfigRegistry,
    TracingConfig,
    TracingConfigRegistry,
)
from fibench.runtime.dispatch import Binding, Dispatcher
from fibench.runtime.host import warn_once
from fibench.runtime.session import active, on_change
from fibench.runtime.signature import DECLINED, Arguments, in_order, parameters_of
from fibench.runtime.tracing.tracer import Tracer

P = ParamSpec("P")
R = TypeVar("R")
Location = str | os.PathLike[str] | Dataset | None
ApplyConfigs = ApplyConfig | Mapping[str, ApplyConfig] | ApplyConfigRegistry | None
TracingConfigs = TracingConfig | Mapping[str, TracingConfig] | TracingConfigRegistry | None
Naming = str | Callable[..., str]
Parameters = Sequence[inspect.Parameter]


_numbers = count()


def enable_apply(
    dataset_path: Location = None,
    apply_config: ApplyConfigs = None,
    *,
    adapters: bool = True,
) -> Applier:
    """Runs the dataset's best solutions from now on. The result is also a context manager."""
    configs = ApplyConfigRegistry.of(apply_config)
    return Applier(Dataset(_root(dataset_path)), configs, adapters=adapters).start()


def enable_tracing(
    dataset_path: Location = None,
    tracing_config: TracingConfigs = None,
    *,
    adapters: bool = True,
    flush_seconds: float = 10,
) -> Tracer:
    """Records calls from now on, in a dataset that may be new. Also a context manager."""
    configs = TracingConfigRegistry.of(tracing_config)
    if not 0 < flush_seconds <= 86_400:
        raise FibenchError(f"flush_seconds must be above 0 and at most a day, not {flush_seconds}")
    root = _root(dataset_path)
    try:
        if not is_dataset(root):
            (root / "definitions").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FibenchError(f"cannot make a dataset at {root}: {error.strerror}") from None
    return Tracer(Dataset(root), configs, flush_seconds, adapters=adapters).start()


def disable_apply() -> None:
    if applier := Applier.current():
        applier.stop()


def disable_tracing() -> None:
    """Stops tracing, and writes what was recorded."""
    if tracer := Tracer.current():
        tracer.stop()


@overload
def apply(def_name_or_resolver: Naming) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
@overload
def apply(
    def_name_or_resolver: Naming,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    fallback: Callable[..., Any] | None = None,
) -> Any: ...
def apply(
    def_name_or_resolver: Naming,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    fallback: Callable[..., Any] | None = None,
) -> Any:
    """Decorates an implementation of a definition, or with `args` or `kwargs` makes one call.

    The definition is named, or is whatever a function of the same arguments returns.
    """
    naming = def_name_or_resolver
    if args is None and kwargs is None:
        return lambda original: _decorate(naming, original)
    args, kwargs = tuple(args or ()), kwargs or {}
    if active.is_on and not is_dynamo_compiling():
        dispatcher, values = _route(naming, (), args, kwargs)
        if (result := dispatcher.dispatch(values)) is not DECLINED:
            return result
    if fallback is None:
        raise FibenchError(f"there is no fallback. {explain(naming, *args, **kwargs)}")
    return fallback(*args, **kwargs)


@overload
def explain() -> list[Explanation]: ...
@overload
def explain(subject: Naming | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation: ...
def explain(subject: Any = None, /, *args: Any, **kwargs: Any) -> Explanation | list[Explanation]:
    """What would run for these arguments, and why. Without any, the choices made so far.

    `subject` is a definition's name, a decorated function or an adapted one.
    """
    applier = Applier.current()
    if subject is None:
        return list(applier.history) if applier else []
    # FlashInfer's `run_return_lse` is `run` with one argument given.
    if isinstance(subject, partial):
        return explain(subject.func, *subject.args, *args, **subject.keywords | kwargs)
    if inspect.ismethod(subject):
        subject, args = subject.__func__, (subject.__self__, *args)
    if not isinstance(subject, str) and subject in explainers:
        return explainers[subject](*args, **kwargs)
    if not applier:
        return Explanation(getattr(subject, "__name__", str(subject)), "apply is not enabled")
    if not isinstance(name := subject(*args, **kwargs) if callable(subject) else subject, str):
        raise FibenchError(f"{subject!r} is neither decorated with `apply` nor adapted")
    return _explain(name, (), *args, **kwargs)


def _decorate(naming: Naming, original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = parameters_of(original)
    # A shorter call may have left an input to its default, and a last tensor may be no output.
    full = len(parameters) * any(p.default is not p.empty for p in parameters)
    fixed = _dispatcher(naming).dispatch if isinstance(naming, str) else None
    number = next(_numbers)

    @wraps(original)
    def applied(*args: Any, **kwargs: Any) -> Any:
        if not active.is_on:
            return original(*args, **kwargs)
        if is_dynamo_compiling():
            name = naming if isinstance(naming, str) else naming(*args, **kwargs)
            return torch_compile.traceable(number, name, original, args, kwargs)
        if (
            fixed
            and not kwargs
            and (not full or (len(args) >= full and not isinstance(args[-1], Tensor)))
        ):
            result = fixed(args)
        else:
            dispatcher, values = _route(naming, parameters if kwargs or full else (), args, kwargs)
            result = dispatcher.dispatch(values)
        return original(*args, **kwargs) if result is DECLINED else result

    torch_compile.functions[number] = applied
    explainers[applied] = partial(_explain, naming, parameters)
    return applied


def _explain(naming: Naming, parameters: Parameters, /, *args: Any, **kwargs: Any) -> Explanation:
    dispatcher, values = _route(naming, parameters, args, kwargs)
    return dispatcher.explain(values)


def _route(
    naming: Naming, parameters: Parameters, args: Arguments, kwargs: Mapping[str, Any]
) -> tuple[Dispatcher, Arguments]:
    """The dispatcher of a call's definition, and the call's arguments in that one's order."""
    name = naming if isinstance(naming, str) else naming(*args, **kwargs)
    for session in (Applier.current(), Tracer.current()) if kwargs or parameters else ():
        if session and (definition := session.index.definitions.get(name)):
            return _dispatcher(name), in_order(definition, args, kwargs, parameters)
    return _dispatcher(name), args


@cache
def _dispatcher(name: str) -> Dispatcher:
    return Dispatcher(name, lambda *_: Binding(name))


def _root(given: Location) -> Path:
    """The dataset's folder as an absolute path, since the program may change directory."""
    default = os.environ.get("FIB_DATASET_PATH") or "."
    path = given.root if isinstance(given, Dataset) else default if given is None else given
    return Path(path).expanduser().absolute()


def _follow_environment() -> None:
    switches = (("FIB_ENABLE_TRACING", enable_tracing), ("FIB_ENABLE_APPLY", enable_apply))
    for variable, enable in switches:
        try:
            if os.environ.get(variable) == "1":
                enable()
        except FibenchError as error:
            warn_once(f"{variable} is ignored: {error}")


on_change.append(follow_sessions)
_follow_environment()
