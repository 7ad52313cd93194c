"""Settings from a YAML or JSON file, in FlashInfer-Bench's layout."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from fibench.dataset.reading import explain, read_bytes
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import Definition, Settings, Tolerance

_SECTIONS = ("op_type_config", "definition_config")
# FlashInfer-Bench's keys for things that fibench always does, or does its own way.
_IGNORED = ("extra", "profile_baseline", "use_isolated_runner", "log_dir")


def settings_from(options: dict[str, Any], origin: str) -> Settings:
    """From flat options, in which the keys of `Tolerance` stand beside those of `Settings`."""
    given = {key: value for key, value in options.items() if value is not None}
    if "timeout_seconds" in given:
        given["timeout"] = given.pop("timeout_seconds")
    known = [*Settings.model_fields, *Tolerance.model_fields]
    for key in given:
        if key not in known and key not in _IGNORED:
            raise FibenchError(f"{origin}: unknown key {key!r}{did_you_mean(str(key), known)}")
    fields = {key: given[key] for key in Settings.model_fields if key in given}
    if tolerance := {key: given[key] for key in Tolerance.model_fields if key in given}:
        fields["tolerance"] = tolerance
    try:
        return Settings(**fields)
    except ValidationError as error:
        raise FibenchError(f"{origin}: {explain(error)[0]}") from None


def config_layers(path: Path, definition: Definition) -> list[Settings]:
    """The settings that apply to a definition, weakest first: op type, definition, top level."""
    try:
        top = _mapping(yaml.safe_load(read_bytes(path)), path)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise FibenchError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise FibenchError(f"{path}: not valid YAML: {error}") from None
    for key in top:
        if key not in _SECTIONS and (hint := did_you_mean(str(key), _SECTIONS, cutoff=0.8)):
            raise FibenchError(f"{path}: unknown key {key!r}{hint}")
    layers = []
    for section, name in zip(_SECTIONS, (definition.op_type, definition.name), strict=True):
        entries = _mapping(top.pop(section, None), path)
        layers += [
            _mapping(entry, path)
            for key, entry in entries.items()
            if str(key).casefold() == name.casefold()
        ]
    return [settings_from(layer, str(path)) for layer in (*layers, top)]


def _mapping(value: Any, path: Path) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise FibenchError(f"{path}: expected `key: value` pairs, not a {type(value).__name__}")
    return value or {}
