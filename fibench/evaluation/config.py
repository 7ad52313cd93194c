"""Settings from a YAML or JSON file, in FlashInfer-Bench's layout."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, lru_cache, reduce
from pathlib import Path
from typing import Any
from weakref import WeakSet

import yaml
from pydantic import ValidationError

from fibench.dataset import Dataset, Problem
from fibench.dataset.reading import explain, read_bytes
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import Definition, Settings, Tolerance

_SECTIONS = ("op_type_config", "definition_config")
# FlashInfer-Bench's keys for things that fibench always does, or does its own way.
_IGNORED = ("extra", "profile_baseline", "use_isolated_runner", "log_dir")
_read_pipe = cache(read_bytes)


def settings_from(options: dict[str, Any], origin: str) -> Settings:
    """Takes flat options, in which the keys of `Tolerance` stand beside those of `Settings`."""
    known = [*Settings.model_fields, *Tolerance.model_fields]
    nested = options.get("tolerance") if isinstance(options.get("tolerance"), dict) else None
    _check_keys(options, [*known, "timeout_seconds", *_IGNORED], origin)
    _check_keys(nested or {}, list(Tolerance.model_fields), f"{origin}: tolerance")
    given = {key: value for key, value in options.items() if value is not None}
    if "timeout_seconds" in given:
        if "timeout" in given:
            raise FibenchError(f"{origin}: give timeout or timeout_seconds, not both")
        given["timeout"] = given["timeout_seconds"]
    fields = {key: given[key] for key in Settings.model_fields if key in given}
    try:
        settings = Settings(**fields)
        if flat := {key: given[key] for key in Tolerance.model_fields if key in given}:
            tolerance = settings.tolerance.overridden_by(Tolerance(**flat))
            return Settings.model_validate(fields | {"tolerance": tolerance})
    except ValidationError as error:
        raise FibenchError(f"{origin}: {explain(error)[0]}") from None
    return settings


def effective_settings(definition: Definition, flags: Settings, path: Path | None) -> Settings:
    """Weakest first: the definition's tolerance, op type's entry, own entry, top level, flags."""
    config = _load(path) if path else _Config(Settings(), {})
    keys = zip(_SECTIONS, (definition.op_type.casefold(), definition.name.casefold()), strict=True)
    layers = [*(config.entries[key] for key in keys if key in config.entries), config.top, flags]
    return reduce(Settings.overridden_by, layers, Settings(tolerance=definition.tolerance))


def check_config(path: Path, dataset: Dataset, *unfiled: Definition) -> None:
    """Refuses a mistyped name. Reports any other that the dataset lacks, as configs are shared."""
    config = _load(path)
    if not config.entries or dataset in config.checked:
        return
    definitions = [*dataset.definitions(), *unfiled]
    names = ({one.op_type for one in definitions}, {one.name for one in definitions})
    known = {s: {n.casefold(): n for n in own} for s, own in zip(_SECTIONS, names, strict=True)}
    for section, name in config.entries:
        if name not in known[section]:
            noun = section.removesuffix("_config")
            message = f"{section} names no {noun} of the dataset: {name!r}"
            if meant := [real for key, real in known[section].items() if _is_typo(name, key)]:
                raise FibenchError(f"{path}: {message}; did you mean {meant[0]!r}?")
            hint = did_you_mean(name, known[section].values())
            dataset.report(Problem(path, None, message + hint, "warning"))
    config.checked.add(dataset)


@dataclass(frozen=True)
class _Config:
    top: Settings
    entries: dict[tuple[str, str], Settings]
    """By section, and name in lower case."""
    checked: "WeakSet[Dataset]" = field(default_factory=WeakSet)


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which YAML would keep only the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value.casefold() in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value.casefold())
        return node


def _load(path: Path) -> _Config:
    """A file is read anew each time, but a pipe can be read only once."""
    return _parse(read_bytes(path) if path.is_file() else _read_pipe(path), path)


@lru_cache(maxsize=8)
def _parse(content: bytes, path: Path) -> _Config:
    try:
        top = _mapping(yaml.load(content, _Loader), str(path))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise FibenchError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise FibenchError(f"{path}: not valid YAML: {error}") from None
    entries = {}
    for section in _SECTIONS:
        for name, entry in _mapping(top.pop(section, None), f"{path}: {section}").items():
            origin = f"{path}: {section}: {name}"
            entries[section, str(name).casefold()] = settings_from(_mapping(entry, origin), origin)
    for key in top:
        if hint := did_you_mean(str(key), _SECTIONS, cutoff=0.7):
            raise FibenchError(f"{path}: unknown key {key!r}{hint}")
    return _Config(settings_from(top, str(path)), entries)


def _check_keys(options: dict[str, Any], known: list[str], origin: str) -> None:
    for key in options:
        if key not in known:
            raise FibenchError(f"{origin}: unknown key {key!r}{did_you_mean(str(key), known)}")


def _mapping(value: Any, origin: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise FibenchError(f"{origin}: expected `key: value` pairs, not a {type(value).__name__}")
    return value or {}


def _is_typo(given: str, real: str) -> bool:
    """Letters are swapped, or one is missing or extra. Another letter or number is another name."""
    given, real = given.replace("-", "_"), real.replace("-", "_")
    if abs(len(given) - len(real)) > 1 or re.findall(r"\d+", given) != re.findall(r"\d+", real):
        return False
    ours, theirs = Counter(given), Counter(real)
    # One slip in a short name leaves too little of it for `did_you_mean`.
    is_close = _with_a_letter_dropped(given) & _with_a_letter_dropped(real)
    has_same_letters = ((ours - theirs) + (theirs - ours)).total() <= 1
    return has_same_letters and bool(is_close or did_you_mean(given, [real], 0.75))


def _with_a_letter_dropped(name: str) -> set[str]:
    """The name itself is among them."""
    return {name[:index] + name[index + 1 :] for index in range(len(name) + 1)}
