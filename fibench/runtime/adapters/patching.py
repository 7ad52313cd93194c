"""Installs the adapters while a session wants them, and removes them afterwards."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partialmethod
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from fibench.runtime.adapters.adapter import Adapter
from fibench.runtime.host import warn_once
from fibench.runtime.session import active, lock

_replaced: list[tuple[Any, str, Any, Any]] = []


class _AfterImport(MetaPathFinder):
    """Importing FlashInfer starts CUDA, so it is adapted only when the host imports it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "flashinfer":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                with lock:
                    if self in sys.meta_path:
                        _adapt(name)

            vars(spec.loader)["exec_module"] = execute_and_adapt
        return spec


_after_import = _AfterImport()


def follow_sessions() -> None:
    is_wanted = any(session.uses_adapters for session in active.sessions.values())
    if is_wanted and _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
        for library in {"torch", "flashinfer"} & sys.modules.keys():
            _adapt(library)
    elif not is_wanted and _after_import in sys.meta_path:
        sys.meta_path.remove(_after_import)
        while _replaced:
            owner, name, original, wrapper = _replaced.pop()
            # Whoever has patched it since keeps their patch.
            if vars(owner)[name] is wrapper:
                setattr(owner, name, original)


def _adapt(library: str) -> None:
    try:
        for adapter in import_module(f"{__package__}.{library}").ADAPTERS:
            for place in adapter.places:
                holder, _, name = place.rpartition(".")
                owner = resolve_name(holder)
                original = vars(owner)[name]
                setattr(owner, name, wrapper := _wrapper(adapter, original))
                _replaced.append((owner, name, original, wrapper))
    except Exception as error:
        warn_once(f"{library} is not adapted: {error!r}")


@cache
def _wrapper(adapter: Adapter, original: Callable[..., Any] | partialmethod[Any]) -> Any:
    if isinstance(original, partialmethod):
        return partialmethod(_wrapper(adapter, original.func), **original.keywords)
    return adapter.wrap(original)
