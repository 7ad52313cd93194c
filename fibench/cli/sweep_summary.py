"""What `sweep` prints: a grid of times, what was not measured, and the smallest failures."""

from typing import TYPE_CHECKING

from fibench.cli.output import print_table, say
from fibench.cli.summary import print_summary
from fibench.dataset.browsing import cell
from fibench.schema import Performance
from fibench.schema.units import figure
from fibench.sweep.results import Outcome, Sweep, group_by

if TYPE_CHECKING:
    from fibench.analysis.export.batches import Projection


def print_sweep(found: Sweep) -> None:
    for definition, results in found.by_definition().items():
        print_summary(definition, results)
        say()
    _print_grids(found.outcomes)
    unmeasured = (o for o in found.outcomes if o.state == "pruned" or o.is_fault)
    for (state, cause), (first, *others) in group_by(
        unmeasured, lambda o: (o.state, o.cause)
    ).items():
        more = f" and {len(others)} more" if others else ""
        say(f"\n{state.upper()} {first.label} on {cell(first.point)}{more}: {cause}")
    for cause, ((point, _), *rest) in group_by(found.left_out, lambda case: case.cause).items():
        say(f"\nLEFT OUT {cell(point)}{f' and {len(rest)} more' if rest else ''}: {cause}")
    if found.coverage:
        covered, total, of = found.coverage
        say(f"\nThe sample covers {covered:,} of {total:,} {of}.")
    for original, smallest in found.counterexamples:
        say(f"\nSMALLEST FAILURE {smallest.label} ({smallest.cause}) on {cell(smallest.point)}")
        if smallest is not original:
            say(f"  It was shrunk from {cell(original.point)}.")
        evaluation = smallest.evaluation
        assert smallest.trace
        assert evaluation.provenance
        say(f"  {evaluation.message}")
        say(
            f"  To replay it, give `fibench eval` the solution and: "
            f"--definition {smallest.definition} "
            f"--workload {smallest.trace.workload.uuid} --seed {evaluation.provenance.seed}"
        )


def _print_grids(outcomes: list[Outcome]) -> None:
    runnable = [outcome for outcome in outcomes if outcome.state != "unavailable"]
    forward = {
        key: times
        for key, outcome in enumerate(runnable)
        if outcome.trace and (times := outcome.evaluation.performance or outcome.evaluation.forward)
    }
    backward = {key: times.backward for key, times in forward.items() if times.backward}
    time = "kernel_gpu_ms" if any(p.kernel_gpu_ms for p in forward.values()) else "kernel_ms"
    passes = {"those that passed": forward}
    if backward or any(o.trace and o.evaluation.forward for o in runnable):
        passes = {"the forward pass": forward, "the backward pass alone": backward}
    for name, measured in passes.items():
        if measured is backward:
            say()
        cells = {key: _cell(times, time) for key, times in measured.items()}
        _print_grid(f"Each case, with the {time} of {name}:", runnable, cells)
    if any(times.peak_memory_bytes is not None for times in forward.values()):
        say("In brackets is the peak memory in MiB: of the forward pass, and then of both.")


def _cell(times: Performance, time: str) -> str:
    peak, milliseconds = times.peak_memory_bytes, getattr(times.autograd or times, time)
    return figure(milliseconds) + ("" if peak is None else f" ({figure(peak / 2**20)})")


def _print_grid(title: str, outcomes: list[Outcome], cells: dict[int, str]) -> None:
    """A row for each case and a column for each solution. `cells` is by position in `outcomes`."""
    labels = list(dict.fromkeys(outcome.label for outcome in outcomes))
    rows: dict[tuple[object, ...], dict[str, str]] = {}
    for index, outcome in enumerate(outcomes):
        why = str(outcome.cause) if outcome.state == "failed" else outcome.state
        rows.setdefault(tuple(outcome.point.values()), {})[outcome.label] = cells.get(index, why)
    if rows:
        names = list(outcomes[0].point)
        say(title)
        body = ([*point, *(row.get(label, "-") for label in labels)] for point, row in rows.items())
        print_table([*names, *labels], body, left=len(names))


def print_batches(batches: list["Projection"]) -> None:
    header = ["solution", "tp", "batch_spec", "T", "P", "D", "append", "prefill", "decode"]
    rows = [
        [
            *(row.fused.solution, row.fused.tp, row.fused.spec),
            *map(
                figure, (row.fused.ms, row.prefill_ms, row.decode_ms, row.append and row.append.ms)
            ),
            *map(figure, (row.projected_prefill_ms, row.projected_decode_ms, row.ratio)),
        ]
        for row in batches
    ]
    say()
    print_table([*header, "T/(P+D)"], rows, left=3)
    say("In ms: T is the fused call, and P and D are its prefills and its decodes alone.")
    say("`prefill` and `decode` split T as P to D. Trust that only where T/(P+D) is near 1.")
