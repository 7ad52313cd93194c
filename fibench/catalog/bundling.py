"""Copies functions of the catalog, with all that they use, into one source text."""

import ast
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PACKAGE = "fibench.catalog."
_LINE_LENGTH = 100


class Statement(NamedTuple):
    node: ast.stmt
    text: str
    """With the comments above it."""


def bundle(targets: Iterable[str], entry_points: Sequence[str]) -> str:
    """The functions named as `module:function`, all that they use, and then the entry points."""
    needed: dict[tuple[str, str], Statement] = {}
    for target in targets:
        module, name = target.split(":")
        _collect(module, name, needed)
    standard, third_party = set[str](), set[str]()
    for (_, name), (node, _) in needed.items():
        if isinstance(node, ast.Import | ast.ImportFrom):
            alone = isinstance(node, ast.ImportFrom) and f"from {node.module} import {name}"
            line = alone or ast.unparse(node)
            is_standard = line.split()[1].split(".")[0] in sys.stdlib_module_names
            (standard if is_standard else third_party).add(line)
    header = [
        sorted(group, key=lambda line: (line.startswith("from"), line))
        for group in (standard, third_party)
    ]
    # In the order of their files, since one comment may cover several.
    in_order = sorted(
        (module, found.node.lineno, found)
        for (module, _), found in needed.items()
        if isinstance(found.node, ast.Assign)
    )
    constants = [found.text for *_, found in in_order]
    preamble = "\n\n".join("\n".join(lines) for lines in (*header, constants) if lines)
    code = [t for node, t in needed.values() if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return "\n\n\n".join([preamble, *code, *entry_points]).lstrip() + "\n"


def call(opening: str, target: str, arguments: Mapping[str, str]) -> str:
    """A statement that calls `module:function` with those of the arguments that it takes."""
    module, name = target.split(":")
    function = _statements(module)[name].node
    assert isinstance(function, ast.FunctionDef)
    taken = [parameter.arg for parameter in function.args.args if parameter.arg in arguments]
    return _bracketed(f"    {opening} {name}(", [f"{key}={arguments[key]}" for key in taken], ")")


def entry_point(name: str, parameters: Sequence[str], *body: str) -> str:
    return "\n".join([_bracketed(f"def {name}(", parameters, "):"), *body])


def _bracketed(opening: str, items: Sequence[str], closing: str) -> str:
    line = opening + ", ".join(items) + closing
    if len(line) <= _LINE_LENGTH:
        return line
    indent = opening.removesuffix(opening.lstrip())
    return "\n".join([opening, *(f"{indent}    {item}," for item in items), indent + closing])


def _collect(module: str, name: str, needed: dict[tuple[str, str], Statement]) -> None:
    """Adds a statement after those that it uses."""
    if (module, name) in needed:
        return
    statement = _statements(module)[name]
    node = statement.node
    if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(_PACKAGE):
        _collect(node.module.removeprefix(_PACKAGE), name, needed)
        return
    for used in ast.walk(node):
        if isinstance(used, ast.Name) and used.id != name and used.id in _statements(module):
            _collect(module, used.id, needed)
    needed[module, name] = statement


@cache
def _statements(module: str) -> dict[str, Statement]:
    """A file's top-level statements, by the names that they bind."""
    source = Path(__file__).parent.joinpath(*module.split(".")).with_suffix(".py").read_text()
    lines, start = source.splitlines(), 0
    statements: dict[str, Statement] = {}
    for node in ast.parse(source).body:
        assert node.end_lineno
        text, start = "\n".join(lines[start : node.end_lineno]).strip(), node.end_lineno
        statements |= dict.fromkeys(_bound_names(node), Statement(node, text))
    return statements


def _bound_names(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Assign([ast.Name(name)]):
            return [name]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name for alias in aliases]
    return []
