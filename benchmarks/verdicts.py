"""Gives the same solutions to fibench and to FlashInfer-Bench, and prints the verdicts.

    python benchmarks/verdicts.py [--incumbent COMMAND] [--dataset DIR]

With no dataset, the solutions are the faulty and the honest ones of tests/support/pitfalls.py.
The incumbent runs each in a process of its own, since some would spoil its verdicts on the rest.
"""

import argparse
import shlex
import shutil
import statistics
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs

from fibench import Dataset, Evaluator
from tests.support.pitfalls import PITFALLS


def verdict(traces):
    """Each outcome and how often it came, with the speedup that a pass is credited with."""
    evaluations = [trace.evaluation for trace in traces]
    counts = Counter(e.reason or e.status.value for e in evaluations)
    text = ", ".join(f"{name} x{n}" if len(traces) > 1 else name for name, n in counts.items())
    if speedups := [e.performance.speedup_factor for e in evaluations if e.performance]:
        text += f" ({statistics.geometric_mean(speedups):.2g}x)"
    return text or "no result"


def incumbent_verdict(command, timeout, definition, solution, workloads, source):
    with tempfile.TemporaryDirectory() as root:
        dataset = jobs.write_dataset(Path(root), definition, [solution], workloads, source)
        run = ["timeout", "--kill-after=1", str(timeout), *command, "run", "--local", root]
        subprocess.run(run, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        return verdict(list(dataset.traces()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--incumbent", type=shlex.split, default=shutil.which("flashinfer-bench"))
    parser.add_argument("--dataset", type=Dataset)
    parser.add_argument("--jobs", type=int, default=1, help="above 1, ignore the incumbent's times")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each solution")
    arguments = parser.parse_args()
    source = arguments.dataset or jobs.BUNDLED
    if arguments.dataset:
        definitions = {definition.name: definition for definition in source.definitions()}
        entries = [
            (definitions[solution.definition], solution, source.workloads(solution.definition))
            for solution in source.solutions()
        ]
    else:
        entries = [(p.definition, p.solution(), [p.workload(on_gpu=True)]) for p in PITFALLS]

    ours = {solution.name: [] for _, solution, _ in entries}
    with Evaluator(source) as evaluator:
        for name in dict.fromkeys(definition.name for definition, _, _ in entries):
            group = [entry for entry in entries if entry[0].name == name]
            (definition, _, workloads), solutions = group[0], [entry[1] for entry in group]
            save = bool(arguments.dataset)
            for trace in evaluator.evaluate(definition, solutions, workloads, save=save):
                ours[trace.solution].append(trace)

    def row(entry):
        theirs = arguments.incumbent and incumbent_verdict(
            arguments.incumbent, arguments.timeout, *entry, source
        )
        return f"| {entry[1].name} | {verdict(ours[entry[1].name])} | {theirs or ''} |"

    print("| Solution | fibench | FlashInfer-Bench |\n|---|---|---|")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for line in pool.map(row, entries):
            print(line, flush=True)


if __name__ == "__main__":
    main()
