"""Keeps tasks and their results in SQLite, and appends each trace to the dataset exactly once."""

import sqlite3
from dataclasses import astuple
from pathlib import Path

from fibench.dataset.dataset import STATE_FOLDER
from fibench.dataset.writing import append_lines, sync_folder, write_file
from fibench.errors import FibenchError
from fibench.serve.task import TaskRecord

_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE tasks (
    id TEXT PRIMARY KEY, address TEXT, author TEXT, definition TEXT, solution TEXT, terms TEXT,
    total INTEGER, submission BLOB
);
CREATE INDEX tasks_by_solution ON tasks (solution);
CREATE TABLE results (id TEXT PRIMARY KEY, result BLOB);
CREATE TABLE unfiled (id TEXT PRIMARY KEY, path TEXT, lines BLOB);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


class Store:
    """Not thread-safe: `TaskQueue` holds its lock around every call."""

    def __init__(self, root: Path) -> None:
        self._root, folder = root, root / STATE_FOLDER
        folder.mkdir(mode=0o700, exist_ok=True)
        path = folder / "tasks.sqlite"
        # Confinement keeps a solution from the files, but not from changing their modes.
        folder.chmod(0o700)
        for file in folder.glob(f"{path.name}*"):
            file.chmod(0o600)
        write_file(folder / ".gitignore", b"*\n")
        sync_folder(root)
        try:
            self._db = sqlite3.connect(path, timeout=1, check_same_thread=False)
            # The lock keeps a second server out, and lets the log work on a network file system.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._db.execute("PRAGMA journal_mode = WAL")
            # Each commit reaches the disk before a client hears of it.
            self._db.execute("PRAGMA synchronous = FULL")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if not version:
                self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise FibenchError(f"another `fibench serve` is using {root.absolute()}") from None
            raise FibenchError(f"cannot open {path}: {error}") from None
        if version > _FORMAT:
            self.close()
            raise FibenchError(f"{path} was written by a later fibench; upgrade to open it")
        self._maybe_appended = {id for (id,) in self._db.execute("SELECT id FROM unfiled")}

    def close(self) -> None:
        self._db.close()

    def add(self, record: TaskRecord, submission: bytes) -> None:
        with self._db:
            row = (*astuple(record), submission)
            self._db.execute("INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def unfinished(self) -> list[TaskRecord]:
        rows = self._db.execute(
            "SELECT id, address, author, definition, solution, terms, total FROM tasks "
            "WHERE id NOT IN (SELECT id FROM results) ORDER BY rowid"
        )
        return [TaskRecord(*row) for row in rows]

    def submission(self, id: str) -> bytes | None:
        return self._one("SELECT submission FROM tasks WHERE id = ?", id)

    def submission_of(self, solution: str) -> bytes | None:
        return self._one("SELECT submission FROM tasks WHERE solution = ? ORDER BY rowid", solution)

    def result(self, id: str) -> bytes | None:
        return self._one("SELECT result FROM results WHERE id = ?", id)

    def finish(self, id: str, result: bytes, path: Path | None, lines: bytes) -> None:
        """In one transaction, stores the result and the `lines` that are to go to `path`."""
        with self._db:
            self._db.execute("INSERT INTO results VALUES (?, ?)", (id, result))
            if path and lines:
                row = (id, str(path.relative_to(self._root)), lines)
                self._db.execute("INSERT INTO unfiled VALUES (?, ?, ?)", row)

    def append_traces(self) -> list[str]:
        """Appends the stored lines to their files. Returns the errors of those that still wait."""
        faults = []
        for id, name, lines in self._db.execute("SELECT * FROM unfiled").fetchall():
            path = self._root / name
            try:
                # A crash may have come between appending the lines and noting that.
                if id in self._maybe_appended and path.exists():
                    lines = _absent(lines, path)
                self._maybe_appended.add(id)
                # They must be on the disk before the store forgets them, even if none is absent.
                append_lines(path, lines, sync=True)
                with self._db:
                    self._db.execute("DELETE FROM unfiled WHERE id = ?", [id])
                self._maybe_appended.remove(id)
            except (FibenchError, OSError, sqlite3.Error) as error:
                faults.append(str(error))
        return faults

    def _one(self, query: str, key: str) -> bytes | None:
        row = self._db.execute(f"{query} LIMIT 1", [key]).fetchone()
        return bytes(row[0]) if row else None


def _absent(lines: bytes, path: Path) -> bytes:
    """The lines that the file lacks. Each has a timestamp and a seed, so none occurs twice."""
    missing = dict.fromkeys(lines.splitlines())
    with path.open("rb") as file:
        for line in file:
            missing.pop(line.rstrip(b"\r\n"), None)
    return b"".join(line + b"\n" for line in missing)
