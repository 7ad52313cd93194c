"""Measures how many faulty kernels fibench rejects, and how many honest ones.

    python benchmarks/mutation.py [--device cuda:0] [--corpus NAME ...] [--sample N] [--incumbent]

A corpus in `mutants/corpus/` has operations, each with an honest kernel and some written bugs
(`mutants/operations.py` gives the format). `mutants/operators.py` derives more honest kernels and
the mutants. An oracle that is independent of fibench tries each faulty kernel on a wide range of
valid inputs, and calls it wrong if its error against the reference in float64 is ever over four
times that of the worst honest kernel (`mutants/oracle.py` gives the method). Only wrong kernels
count. Those that are equivalent, raise or give a wrong shape are left out.

Kernels are evaluated with default settings. One is rejected if it fails any workload, and one that
was skipped or not run is not rejected. FlashInfer-Bench judges the same kernels on the CPU: by a
restatement of its default rule, or with `--incumbent` by the installed package's own evaluators.
Its samplers' rule is too slow on a CPU, so samplers count as not run there.
"""

import argparse
import json
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from mutants import incumbent, operations, operators, oracle

from fibench import Evaluator, FibenchError

TOOLS = {"fibench": "fibench", "incumbent": "FlashInfer-Bench"}


def parse_arguments():
    corpora = sorted(path.stem for path in operations.CORPUS.glob("*.toml"))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--device", default="cpu")
    add("--corpus", nargs="+", choices=corpora, default=["ordinary", "catalog"])
    add("--only", nargs="+", metavar="OPERATION")
    add("--honest-only", action="store_true")
    add("--sample", type=int, metavar="N", help="this many wrong kernels, and as many honest ones")
    add("--seed", type=int, help="fixes the sample and both tools' inputs")
    add("--repeat", type=int, default=1, metavar="N", help="evaluate each kernel under N seeds")
    add("--copies", type=int, default=1, metavar="N", help="of each workload, with other values")
    add("--compile", action="store_true", help="add each honest kernel under torch.compile")
    add("--incumbent", action="store_true", help="import flashinfer_bench for its verdicts")
    add("--json", type=Path, metavar="FILE", help="write each kernel's source and verdicts")
    arguments = parser.parse_args()
    tables = operations.read_tables(arguments.corpus)
    if unknown := set(arguments.only or ()) - tables.keys():
        parser.error(f"there is no operation {min(unknown)}; choose from {', '.join(tables)}")
    return arguments, {name: tables[name] for name in arguments.only or tables}


def progress(message):
    print(message, file=sys.stderr, flush=True)


def compiled(kernel):
    return replace(
        kernel, name="torch.compile", source=f"{kernel.source}\nrun = torch.compile(run)"
    )


def choose_kernels(chosen, arguments, generator):
    """The (operation, kernel, witness) to evaluate, and how many faulty ones got each label."""
    honest = {operation.name: operators.honest_kernels(operation) for operation in chosen}
    right = [(operation, kernel, "") for operation in chosen for kernel in honest[operation.name]]
    if arguments.compile:
        right += [(o, compiled(honest[o.name][0]), "") for o in chosen if not o.samples]
    faulty = [
        (operation, kernel)
        for operation in ([] if arguments.honest_only else chosen)
        for kernel in operators.faulty_kernels(operation)
    ]
    if arguments.sample is not None:
        right = generator.sample(right, min(arguments.sample, len(right)))
        generator.shuffle(faulty)
    wanted = len(faulty) if arguments.sample is None else arguments.sample
    wrong, counts = [], Counter()
    # A sample labels only as many kernels as it needs.
    while batch := faulty[counts.total() :][: wanted - len(wrong)]:
        for operation in chosen:
            kernels = [kernel for owner, kernel in batch if owner is operation]
            labels = oracle.labels(operation, honest[operation.name], kernels)
            for kernel, label in zip(kernels, labels, strict=True):
                counts[label.verdict] += 1
                if label.verdict == "wrong":
                    wrong.append((operation, kernel, label.witness))
    return right + wrong, counts


def evaluate(evaluator, definition, kernels, workloads, seed):
    """fibench's outcome and message for each kernel."""
    solutions = [kernel.solution(definition, f"kernel_{n}") for n, kernel in enumerate(kernels)]
    try:
        results = evaluator.evaluate(definition, solutions, workloads, seed=seed, save=False)
    except FibenchError as error:
        return [("not run", str(error))] * len(kernels)
    outcomes = []
    for solution in solutions:
        own = [trace.evaluation for trace in results if trace.solution == solution.name]
        if failed := [evaluation for evaluation in own if evaluation.status != "PASSED"]:
            outcomes.append(("rejected", f"{failed[0].reason}: {failed[0].message}"))
        elif len(own) < len(workloads):
            skips = (skip for skip in results.skipped if skip.solution in (None, solution.name))
            outcomes.append(("not run", next((skip.cause for skip in skips), "")))
        else:
            outcomes.append(("passed", " ".join({w: 0 for e in own for w in e.warnings or ()})))
    return outcomes


def measure(evaluator, operation, entries, root, seed, arguments):
    """A row for each of one operation's kernels."""
    kernels = [kernel for _, kernel, _ in entries]
    workloads = operation.write_workloads(root)
    copies = [
        workload.model_copy(update={"uuid": f"{workload.uuid}-{number}"})
        for number in range(1, arguments.copies)
        for workload in workloads
    ]
    ours = evaluate(evaluator, operation.definition, kernels, workloads + copies, seed)
    torch.default_generator.manual_seed(seed)
    if arguments.incumbent:
        theirs = incumbent.by_package(operation, kernels, workloads, root)
    else:
        theirs = incumbent.by_default_rule(operation, kernels)
    return [
        {"operation": operation.name, **vars(kernel), "witness": witness, "seed": seed}
        | {
            "workloads": len(workloads + copies),
            "fibench": outcome,
            "message": message,
            "incumbent": other,
        }
        for (_, kernel, witness), (outcome, message), other in zip(
            entries, ours, theirs, strict=True
        )
    ]


def rate(rows, tool):
    counts = Counter(row[tool] for row in rows)
    rejected, missing = counts["rejected"], counts["not run"]
    text = f"{rejected} of {len(rows)} ({rejected / max(len(rows), 1):.2%})"
    if missing:
        text += f"; {rejected / max(len(rows) - missing, 1):.2%} without {missing} not run"
    return text


def first_line(message):
    return message.strip().partition("\n")[0][:240]


def report(rows, counts):
    honest = [row for row in rows if row["kind"] == "honest"]
    wrong = [row for row in rows if row["kind"] != "honest"]
    yield "Wrong kernels that fibench passed:"
    for row in wrong:
        if row["fibench"] == "passed":
            yield f"  {row['operation']} [{row['kind']}] {row['name']}  ({row['witness']})"
    yield "\nHonest kernels that fibench rejected:"
    for row in honest:
        if row["fibench"] == "rejected":
            yield f"  {row['operation']} {row['name']}: {first_line(row['message'])}"
    yield "\nKernels that fibench did not run:"
    causes = Counter((r["operation"], r["message"]) for r in rows if r["fibench"] == "not run")
    for (name, message), count in causes.items():
        yield f"  {name}, {count} kernels: {first_line(message)}"
    yield "\n| Kind | Wrong | Not rejected by fibench | By FlashInfer-Bench |\n|---|---|---|---|"
    for kind, count in Counter(row["kind"] for row in wrong).most_common():
        left = (sum(r["kind"] == kind and r[tool] != "rejected" for r in wrong) for tool in TOOLS)
        yield f"| {kind} | {count} | {' | '.join(map(str, left))} |"
    yield (
        f"\nOf {counts.total()} faulty kernels, {counts['wrong']} are wrong, "
        f"{counts['equivalent']} are equivalent, and {counts['broken']} raise or give a wrong "
        f"shape. The honest kernels were given {sum(row['workloads'] for row in honest)} workloads."
    )
    yield "\n| Rejected by | Wrong kernels | Honest kernels |\n|---|---|---|"
    for tool, title in TOOLS.items():
        yield f"| {title} | {rate(wrong, tool)} | {rate(honest, tool)} |"
    yield ""
    for tool, title in TOOLS.items():
        # There a mutant may be rejected for what it shares with the honest kernel.
        names = {r["operation"] for r in honest if r["name"] == "float32" and r[tool] == "rejected"}
        if count := sum(row["operation"] in names and row[tool] == "rejected" for row in wrong):
            yield f"{title} also rejects the unmutated kernel of {count} of those that it rejects."


def main():
    arguments, tables = parse_arguments()
    start = time.monotonic()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="<string>|<unknown>")  # Some mutants are nonsense.
    seed = random.randrange(1 << 31) if arguments.seed is None else arguments.seed
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "definitions").mkdir()
        with Evaluator(root, arguments.device) as evaluator:
            chosen = [operations.make_operation(*entry, root) for entry in tables.items()]
            entries, counts = choose_kernels(chosen, arguments, random.Random(seed))
            progress(f"Chose {len(entries)} kernels after {time.monotonic() - start:.0f} s")
            for operation in chosen:
                own = [entry for entry in entries if entry[0] is operation]
                for number in range(arguments.repeat if own else 0):
                    rows += measure(evaluator, operation, own, root, seed + number, arguments)
                progress(f"{operation.name}: done after {time.monotonic() - start:.0f} s")
    if arguments.json:
        record = {"device": arguments.device, "seed": seed, "labels": counts, "kernels": rows}
        arguments.json.write_text(json.dumps(record, indent=1))
    print(*report(rows, counts), sep="\n")
    seconds = time.monotonic() - start
    print(f"{len(chosen)} operations on {arguments.device}, --seed {seed}, {seconds:.0f} s.")


if __name__ == "__main__":
    main()
