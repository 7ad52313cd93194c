"""Evaluates honest solutions again and again: rejections, repeatability and memory.

    python benchmarks/steadiness.py [--rounds N] [--save] DATASET[:DEFINITION,...] ...

Every solution of the named definitions (or of all) runs in a new worker process each round.
"""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

import psutil
import pynvml

from fibench import Evaluator


def memory_mib():
    """Of all of fibench's processes, once the last worker has gone and the next is waiting."""
    time.sleep(1.5)
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    gpu = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used
    alive = [process for process in family if process.status() != psutil.STATUS_ZOMBIE]
    return sum(process.memory_full_info().pss for process in alive) >> 20, gpu >> 20, len(alive)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("datasets", nargs="+", metavar="DATASET[:DEFINITION,...]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", action="store_true", help="append the first round's traces")
    arguments = parser.parse_args()
    pynvml.nvmlInit()
    times, count, rejected = defaultdict(list), 0, 0
    with ExitStack() as stack:
        work = []
        for path, _, names in (text.partition(":") for text in arguments.datasets):
            evaluator = stack.enter_context(Evaluator(path))
            every = sorted({solution.definition for solution in evaluator.dataset.solutions()})
            work += [(evaluator, name) for name in (names.split(",") if names else every)]
        for round_ in range(arguments.rounds):
            for evaluator, name in work:
                results = evaluator.evaluate(name, save=arguments.save and not round_)
                count += len(results)
                for skip in results.skipped:
                    print(f"not run: {name} {skip.solution}: {skip.cause}")
                for trace in results:
                    performance = trace.evaluation.performance
                    if not performance:
                        rejected += 1
                        print(
                            f"{trace.solution} {trace.workload.label}: {trace.evaluation.message}"
                        )
                    elif performance.kernel_ms_status == "ok":
                        for field in ("kernel_ms", "kernel_gpu_ms"):
                            key = (field, trace.solution, trace.workload.uuid)
                            times[key].append(getattr(performance, field))
            host, gpu, processes = memory_mib()
            print(f"{count} evaluations, {rejected} rejected. ", end="")
            print(f"Host {host} MiB, GPU {gpu} MiB, {processes} processes", flush=True)
    for field in ("kernel_ms", "kernel_gpu_ms") if arguments.rounds > 1 else ():
        changes = [
            abs(later / earlier - 1)
            for key, values in times.items()
            for earlier, later in itertools.pairwise(values)
            if key[0] == field
        ]
        cuts = statistics.quantiles(changes, n=10)
        print(f"{field} between processes: median {cuts[4]:.2%}, 9 in 10 within {cuts[8]:.2%}")


if __name__ == "__main__":
    main()
