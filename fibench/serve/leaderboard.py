"""The leaderboard page, made again only when something that it depends on has changed."""

import asyncio
import math
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import fibench
from fibench.build.imports import fingerprints
from fibench.dataset import Dataset
from fibench.dataset.dataset import FOLDERS, STATE_FOLDER
from fibench.serve.dataset_cache import folder_stamps
from fibench.serve.models import HTTPError

_EMPTY = b"<!doctype html><title>fibench</title><p>There are no results yet."
_IMPORTS, _KEY = re.compile(rb'"imports": ?\{([^}]*)'), re.compile(rb'"([^"]+)":')


class LeaderboardCache:
    def __init__(self, dataset: Dataset, *, allow_loose: bool = False) -> None:
        self._dataset, self._allow_loose, self._lock = dataset, allow_loose, asyncio.Lock()
        self._stamps: object = None
        self._packages: set[str] = set()
        self._digests: dict[str, str] = {}
        self._page, self._current_at = b"", -math.inf

    async def page(self) -> bytes:
        """Waiting requests share the next rendering, and take no thread from the other routes."""
        asked_at = time.monotonic()
        async with self._lock:
            if self._current_at <= asked_at:
                await asyncio.to_thread(self._refresh)
            return self._page

    def _refresh(self) -> None:
        now, dataset = time.monotonic(), self._dataset
        stamps = folder_stamps(dataset, *FOLDERS, "blob")
        if stamps != self._stamps:
            self._packages = _imported_packages(dataset)
        digests = fingerprints(self._packages, installed=False)
        if (stamps, digests) != (self._stamps, self._digests):
            self._page = self._render() if dataset.files("traces") else _EMPTY
        self._stamps, self._digests, self._current_at = stamps, digests, now

    def _render(self) -> bytes:
        """Runs `fibench report`, since ranking in this process would stall it for seconds."""
        root = self._dataset.root.absolute()
        path = root / STATE_FOLDER / "leaderboard.html"
        command = [sys.executable, "-m", "fibench", "report", "--dataset", root, "--html", path]
        command += ["--allow-loose"] * self._allow_loose
        home = Path(fibench.__file__).parents[1]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=home)
        if done.returncode:
            raise HTTPError(500, done.stderr.strip().rpartition("\n")[2])
        return path.read_bytes()


def _imported_packages(dataset: Dataset) -> set[str]:
    """The names in every trace's `imports`. Parsing the lines would take a hundred times longer."""
    found = set()
    for path in dataset.files("traces"):
        with suppress(OSError), path.open("rb") as file:
            found |= {digests for line in file for digests in _IMPORTS.findall(line)}
    return {name.decode(errors="replace") for name in _KEY.findall(b"".join(found))}
