"""Commands that look inside a solution's launches."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING, Any

from fibench.cli.evaluate import add_setting
from fibench.cli.export import table_writer
from fibench.cli.options import (
    MANY,
    Commands,
    add_allow_read,
    add_command,
    add_filters,
    add_table_output,
    given_grid,
)
from fibench.cli.output import print_json, print_problems, print_table, say, warn
from fibench.errors import FibenchError

if TYPE_CHECKING:
    from fibench.profiling.sanitizer import Check
    from fibench.profiling.session import Setback
    from fibench.schema.profile import Launch, Profile

_MOST_ROWS = 40
_LOG_LINES = 12
_SHARES = {
    "dram": "dram_utilisation",
    "l2": "l2_utilisation",
    "sm": "sm_utilisation",
    "tensor": "tensor_utilisation",
    "occupancy": "occupancy",
}


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "profile", profile, json=True)
    _add_subject(parser)
    parser.add_argument(
        "--ncu", action="store_true", help="add DRAM bytes and utilisation from Nsight Compute"
    )
    parser.add_argument(
        "--save-results", action=BooleanOptionalAction, default=True, help="append the profiles"
    )

    parser = add_command(commands, "sanitize", sanitize, json=True)
    _add_subject(parser)
    parser.add_argument(
        "--tool", help="memcheck (the default), racecheck, initcheck, synccheck or all", **MANY
    )

    parser = add_command(commands, "export-profiles", export_profiles)
    add_table_output(parser, "launches", "shape-labelled")
    add_filters(parser)
    parser.add_argument("--latest", action="store_true", help="only the last profile of each case")
    parser.add_argument(
        "--hold-out", metavar="NAME", help="definitions that shape-labelled marks held_out", **MANY
    )


def _add_subject(parser: ArgumentParser) -> None:
    parser.add_argument("--definition", metavar="NAME", help="(default: the solution's)")
    parser.add_argument("--solution", metavar="NAME|FILE|LIBRARY", help="(default: all)", **MANY)
    cases = parser.add_mutually_exclusive_group()
    cases.add_argument("--workload", metavar="UUID|AXIS=N", help="(default: all)", **MANY)
    cases.add_argument("--axis", metavar="NAME=VALUES", help="a grid, as for sweep", **MANY)
    add_allow_read(parser)
    parser.add_argument("--device", metavar="cuda:N", help="(default: the first GPU)")
    add_setting(parser, "timeout")


def profile(arguments: Namespace) -> int:
    """List each GPU launch of a solution, with its duration and resources."""
    from fibench.profiling import profiler

    found = profiler.profile(ncu=arguments.ncu, save=arguments.save_results, **_subject(arguments))
    if arguments.json:
        profiles = [one.to_dict() for one in found]
        print_json({"profiles": profiles, "setbacks": list(map(asdict, found.setbacks))})
    else:
        for one in found:
            print_profile(one)
        _print_setbacks(found.setbacks)
    return _exit_code(found.setbacks)


def sanitize(arguments: Namespace) -> int:
    """Look for bad memory accesses and races with Compute Sanitizer."""
    from fibench.profiling import sanitizer

    tools = [name.lower() for name in arguments.tool or ["memcheck"]]
    checks = sanitizer.sanitize(
        tools=sanitizer.TOOLS if "all" in tools else tools, **_subject(arguments)
    )
    if arguments.json:
        is_clean = all(check.is_clean for check in checks)
        print_json({"clean": is_clean, "checks": [check.to_dict() for check in checks]})
    else:
        for check in checks:
            print_check(check)
    if any(check.errors for check in checks):
        return 1
    return _exit_code([setback for check in checks for setback in check.setbacks])


def export_profiles(arguments: Namespace) -> None:
    """Write the stored launches as CSV or Parquet."""
    from fibench.analysis.load import profiles
    from fibench.analysis.load.filters import Filters

    if arguments.hold_out and arguments.layout == "launches":
        raise FibenchError("--hold-out goes with --layout shape-labelled")
    write = table_writer(arguments.output)
    wanted = Filters.of(
        definition=arguments.definition, solution=arguments.solution, hardware=arguments.hardware
    )
    found, problems = profiles.read_profiles(arguments.dataset, wanted, latest=arguments.latest)
    print_problems(problems)
    if not found:
        filters = " under these filters" if wanted.allowed else ""
        raise FibenchError(f"there are no profiles{filters}; see `fibench profile`")
    if unknown := {*(arguments.hold_out or ())} - {one.definition for one in found}:
        raise FibenchError(f"there is no profile of {min(unknown)!r} to hold out")
    if arguments.layout == "launches":
        write(profiles.launch_table(found))
    else:
        write(profiles.shape_labelled(found, arguments.hold_out or ()))


def _subject(arguments: Namespace) -> dict[str, Any]:
    from fibench.dataset import Dataset
    from fibench.dataset.query import find_solution

    if not arguments.definition and not arguments.solution:
        raise FibenchError("name a --definition or a --solution; see `fibench list`")
    dataset = Dataset(arguments.dataset)
    definition = (
        arguments.definition or find_solution(dataset, arguments.solution[0], None).definition
    )
    return {
        "definition": definition,
        "solutions": arguments.solution,
        "workloads": arguments.workload,
        "axes": given_grid(arguments.axis),
        "dataset": dataset,
        "device": arguments.device and arguments.device.lower(),
        "timeout": arguments.timeout,
        "allow_read": arguments.allow_read,
        "on_notice": warn,
    }


def _exit_code(setbacks: Sequence["Setback"]) -> int:
    return max((2 if setback.is_fault else 1 for setback in setbacks), default=0)


def print_profile(one: "Profile") -> None:
    from fibench.schema.units import duration

    total = duration(sum(launch.duration_ns for launch in one.launches) / 1e6)
    count = f"{len(one.launches):,} launch{'es' * (len(one.launches) != 1)}"
    say(f"{one.solution} at {one.workload.label}: {count}, {total} on {one.environment.hardware}")
    longest = sorted(enumerate(one.launches), key=lambda item: -item[1].duration_ns)[:_MOST_ROWS]
    header = ["#", "kernel", "family", "duration", "grid", "block", "registers", "shared bytes"]
    if any(launch.counters for launch in one.launches):
        header += ["ncu duration", "dram bytes", *_SHARES]
    if longest:
        rows = ([n, *_cells(launch)][: len(header)] for n, launch in sorted(longest))
        print_table(header, rows, left=3)
    if len(one.launches) > _MOST_ROWS:
        say(f"These are the {_MOST_ROWS} longest. --json gives all.")
    say()


def _cells(launch: "Launch") -> list[str]:
    from fibench.profiling.launches import short_name
    from fibench.schema.profile import Counters
    from fibench.schema.units import duration

    def shown(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    counters = launch.counters or Counters()
    return [
        *(short_name(launch.name), launch.family, duration(launch.duration_ns / 1e6)),
        *("x".join(map(str, extent or "-")) for extent in (launch.grid, launch.block)),
        *(shown(launch.registers_per_thread, ","), shown(launch.shared_memory_bytes, ",")),
        duration(counters.ncu_duration_ns and counters.ncu_duration_ns / 1e6),
        shown(counters.dram_bytes, ","),
        *(shown(getattr(counters, name), ".0%") for name in _SHARES.values()),
    ]


def print_check(check: "Check") -> None:
    verdict = f"{check.errors:,} error{'s' * (check.errors != 1)}"
    state = "CLEAN" if check.is_clean else "FAULTY" if check.errors else "INCOMPLETE"
    ran = f"{len(check.completed)} workload{'s' * (len(check.completed) != 1)} ran to the end"
    say(f"{state} {check.solution} under {check.tool}: {verdict}; {ran}")
    for finding in check.findings:
        where = f" on {_some(finding.workloads)}" if finding.workloads else ""
        say(f"\n{finding.count:,} x{where}:\n{indent(finding.example, '  ')}")
    _print_setbacks(check.setbacks, with_logs=not check.findings)
    say()


def _print_setbacks(setbacks: Sequence["Setback"], *, with_logs: bool = True) -> None:
    for setback in setbacks:
        say(f"\nNOT DONE {setback.solution} on {_some(setback.workloads)}: {setback.cause}")
        for line in setback.log.rstrip().splitlines()[-_LOG_LINES:] if with_logs else ():
            say(f"  | {line[:200]}")


def _some(uuids: Sequence[str]) -> str:
    return f"workload {uuids[0][:8]}{f' and {len(uuids) - 1} more' if uuids[1:] else ''}"
