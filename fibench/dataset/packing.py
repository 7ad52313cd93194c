"""Packs source files into a solution, and unpacks a solution into files to edit."""

import getpass
import os
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError
from pydantic_core import from_json

from fibench.dataset.problems import BadRecord, Problem
from fibench.dataset.reading import explain, read_bytes, read_record
from fibench.dataset.writing import file_name, write_file
from fibench.errors import FibenchError
from fibench.schema import Solution
from fibench.schema.solution import imports

MANIFEST = "solution.json"
_LANGUAGES = {".py": "python", ".cu": "cuda", ".cpp": "cpp", ".cc": "cpp", ".cxx": "cpp"}
_SOURCE_SUFFIXES = {*_LANGUAGES, ".c", ".h", ".hpp", ".cuh", ".inl", ".ptx", ".json", ".txt"}


def load_solution(
    path: Path,
    *,
    definition: str | None = None,
    name: str | None = None,
    author: str | None = None,
    language: str | None = None,
    entry_point: str | None = None,
    default_definition: str | None = None,
) -> Solution:
    """Reads a solution JSON, or packs a source file or folder. Arguments override the files."""
    if path.name == MANIFEST and b'"content"' not in read_bytes(path):
        path = path.parent
    if path.suffix.lower() == ".json" and not path.is_dir():
        fields = read_record(Solution, path).to_dict()
    else:
        fields = _pack(path)
    fields = _given(definition=default_definition) | fields
    fields |= _given(definition=definition, name=name, author=author)
    spec = fields["spec"] = fields.get("spec", {}) | _given(
        language=language, entry_point=entry_point
    )
    if "definition" not in fields:
        raise FibenchError(f"say what {path} implements, with --definition")
    sources = {source["path"]: source["content"] for source in fields["sources"]}
    if "entry_point" not in spec:
        spec["entry_point"] = f"{_entry_file(sources, path)}::run"
    spec.setdefault("language", _language(sources, str(spec["entry_point"])))
    spec.setdefault("target_hardware", ["any"])
    return _validated(fields, path)


def single_file_solution(source: str, spec: dict[str, Any], **fields: Any) -> Solution:
    """A solution in `main.py` whose `run` returns its outputs. `spec` may override the rest."""
    plain = {"language": "python", "target_hardware": ["any"], "entry_point": "main.py::run"}
    fields["spec"] = plain | {"destination_passing_style": False} | spec
    fields["sources"] = [{"path": "main.py", "content": source}]
    return _validated(fields, Path(fields["name"]))


def _validated(fields: dict[str, Any], path: Path) -> Solution:
    try:
        return Solution.model_validate(fields)
    except ValidationError as error:
        raise BadRecord(Problem(path, None, explain(error)[0])) from None


def unpack(solution: Solution, folder: Path | None = None) -> Path:
    """Writes the sources, and a manifest of the rest, to a new or empty folder."""
    folder = folder or Path(file_name(solution.name))
    if folder.exists() and any(folder.iterdir()):
        raise FibenchError(f"{folder} is not empty; name another folder")
    paths = [source.path for source in solution.sources]
    if Path(MANIFEST) in map(Path, paths):
        raise FibenchError(f"a source of {solution.name} has the manifest's name, {MANIFEST}")
    write_sources(solution, folder)
    manifest = solution.to_dict() | {"sources": paths}
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    write_file(folder / MANIFEST, orjson.dumps(manifest, option=options))
    return folder


def write_sources(solution: Solution, folder: Path) -> None:
    """Leaves files that are already right untouched, so that builds stay up to date."""
    for source in solution.sources:
        path, content = folder / source.path, source.content.encode()
        if not path.is_file() or path.read_bytes() != content:
            write_file(path, content, sync=False)


def default_author() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container that is started with `--user 1000` has no name for its user.
        return f"user{os.getuid()}"


def _given(**values: str | None) -> dict[str, str]:
    return {key: value for key, value in values.items() if value is not None}


def _pack(path: Path) -> dict[str, Any]:
    if not path.is_dir():
        sources = [{"path": path.name, "content": _text(path)}]
        return {"name": path.stem, "author": default_author(), "sources": sources}
    manifest = _manifest(path / MANIFEST) if (path / MANIFEST).exists() else {}
    listed = {Path(str(name)) for name in manifest.pop("sources", ())}
    sources = []
    for file in sorted(path.rglob("*")):
        inside = file.relative_to(path)
        # Hidden files such as .env are the likeliest to hold secrets.
        is_hidden = any(part.startswith((".", "__pycache__")) for part in inside.parts)
        is_source = file.suffix.lower() in _SOURCE_SUFFIXES and inside != Path(MANIFEST)
        if file.is_file() and (inside in listed or (is_source and not is_hidden)):
            sources.append({"path": inside.as_posix(), "content": _text(file)})
    if missing := sorted(listed - {Path(source["path"]) for source in sources}):
        message = f"lists the source {str(missing[0])!r}, which is not a file in its folder"
        raise BadRecord(Problem(path / MANIFEST, None, message))
    defaults = {"name": path.resolve().name, "author": default_author()}
    return defaults | manifest | {"sources": sources}


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = from_json(read_bytes(path))
    except ValueError as error:
        raise FibenchError(f"{path}: not valid UTF-8 JSON: {error}") from None
    shapes = {"spec": dict, "sources": list}
    if not isinstance(manifest, dict) or not all(
        isinstance(manifest.get(key, kind()), kind) for key, kind in shapes.items()
    ):
        raise FibenchError(f"{path}: expected a solution whose `sources` is a list of paths")
    return manifest


def _text(path: Path) -> str:
    try:
        return read_bytes(path).decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadRecord(Problem(path, line, "is not UTF-8 text")) from None


def _entry_file(sources: dict[str, str], path: Path) -> str:
    code = [name for name in sources if Path(name).suffix.lower() in _LANGUAGES]
    mains = [name for name in code if Path(name).with_suffix("") == Path("main")]
    if len(candidates := mains or code) != 1:
        raise FibenchError(f"{path} has no main.py; name the entry with --entry-point FILE::SYMBOL")
    return candidates[0]


def _language(sources: dict[str, str], entry_point: str) -> str:
    language = _LANGUAGES.get(Path(entry_point.partition("::")[0]).suffix.lower(), "python")
    if language != "python":
        return "cuda" if any(name.endswith(".cu") for name in sources) else language
    code = "\n".join(sources.values())
    return next((name for name in ("triton", "tilelang") if imports(code, name)), language)
