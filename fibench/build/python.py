"""Python, and the languages embedded in it: Triton, TileLang, CuTe, Helion."""

import ast
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from fibench.errors import did_you_mean
from fibench.failures import Failure
from fibench.schema import Solution


def load(solution: Solution, sources: Path) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
    """The entry function, and `setup` if the entry module has one."""
    entry = solution.spec.entry_path
    # A package makes `from . import helper` work, and the path makes `import helper` work.
    package = ModuleSpec(f"solution_{solution.hash}", None, is_package=True)
    package.submodule_search_locations = [str(sources)]
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    sys.path[:0] = [str(sources), str((sources / entry).parent)]

    name = ".".join([package.name, *entry.parent.parts, entry.stem.replace(".", "_")])
    loader = SourceFileLoader(name, str(sources / entry))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)

    symbol = solution.spec.entry_symbol
    if not callable(run := getattr(module, symbol, None)):
        hint = did_you_mean(symbol, vars(module))
        raise Failure("compile_error", f"{entry} has no function {symbol!r}{hint}")
    setup = getattr(module, "setup", None)
    return run, setup if callable(setup) else None


def looks_returning(solution: Solution, run: Callable[..., Any], inputs: int, outputs: int) -> bool:
    """Whether the function plainly returns its outputs, rather than being handed them."""
    try:
        parameters = inspect.signature(run).parameters.values()
    except ValueError:
        return True
    required = sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in parameters
    )
    if required >= inputs + outputs:
        return False
    if len(parameters) <= inputs and all(p.kind != p.VAR_POSITIONAL for p in parameters):
        return True
    # It could take either call, through *args or defaults.
    return any(
        isinstance(node, ast.Return) and node.value is not None
        for function in ast.parse(solution.entry_source.content.removeprefix("\ufeff")).body
        if isinstance(function, ast.FunctionDef) and function.name == solution.spec.entry_symbol
        for node in ast.walk(function)
    )
