"""Compute Sanitizer's report, with the repeats of each fault gathered into one finding."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from fibench.profiling.messages import MARKER

_PREFIX = "========="
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d[\d,]*) (?:errors?$|hazards? displayed)")
_ABOUT_THE_RUN = re.compile(
    r"COMPUTE-SANITIZER|\w+ SUMMARY|Target application|process didn't terminate|No attachable"
)
_TOOL_FAULT = re.compile(r"Internal Sanitizer Error|not supported|Failed to initialize", re.I)
_PLACE = re.compile(
    r"\bat (?P<kernel>.+?)[+:]0x[0-9a-f]+(?: in (?P<source>.+?:\d+))?(?: \[.*\])?$", re.MULTILINE
)
_EXAMPLE_LINES = 8


@dataclass
class Finding:
    kind: str
    """Such as "Invalid __global__ write of size 4 bytes"."""
    severity: str
    kernel: str | None
    source: str | None
    """A file and a line."""
    example: str
    """The first report, without its host frames."""
    count: int = 0
    workloads: list[str] = field(default_factory=list)


class Report(NamedTuple):
    findings: list[Finding]
    errors: int | None
    """The tool's own count, which includes those that it did not print. None if it was cut off."""
    faults: list[str]
    """Why the tool may have missed errors."""


def read_report(text: str, uuids: list[str]) -> Report:
    """`uuids` are the workloads that the markers stand for."""
    findings: dict[tuple[str | None, ...], Finding] = {}
    errors, faults = None, []
    for title, *details in _entries(text):
        severity, heading = "error", title
        if level := re.match(r"(error|warning|fatal): ", title, re.IGNORECASE):
            severity, heading = level[1].lower(), title[level.end() :]
        if summary := _SUMMARY.match(heading):
            errors = int(summary[1].replace(",", ""))
        elif _TOOL_FAULT.search(heading.partition(" at ")[0]):
            faults.append(heading)
        elif not _ABOUT_THE_RUN.match(heading):
            lines = [line for line in details if not re.match("Host Frame|Saved host", line)]
            place = _PLACE.search("\n".join([heading, *lines]))
            kind = re.split(r" at | called by ", heading)[0]
            key = (kind, *(place.groups() if place else (None, None)))
            example = "\n".join([title, *lines][:_EXAMPLE_LINES])
            finding = findings.setdefault(key, Finding(kind, severity, key[1], key[2], example))
            finding.count += 1
            marker = re.search(rf"Host Frame: ?{MARKER}(\d{{1,9}})\b", "\n".join(details))
            named = uuids[int(marker[1]) :][:1] if marker else uuids if len(uuids) == 1 else []
            finding.workloads += [uuid for uuid in named if uuid not in finding.workloads]
    return Report(list(findings.values()), errors, faults)


def _entries(text: str) -> list[list[str]]:
    """A heading, and the lines that are indented under it."""
    entries: list[list[str]] = []
    for line in text.splitlines():
        if line.startswith(_PREFIX) and (body := line.removeprefix(_PREFIX)).strip():
            if not entries or not body.startswith("   "):
                entries.append([])
            entries[-1].append(body.strip())
    return entries
