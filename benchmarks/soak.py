"""Many clients submit to one server on the CPU, which is killed once. A tenth crash or hang.

python benchmarks/soak.py [--submissions 1000] [--clients 20]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.servers import soak


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--submissions", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--timeout", type=float, default=2, help="the server's, in seconds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FIBENCH_CACHE"] = os.path.join(scratch, "cache")
        start = time.perf_counter()
        before, counts = soak(Path(scratch, "dataset"), **vars(arguments))
        seconds = time.perf_counter() - start
    print(f"Each of {arguments.submissions} submissions has one result, after {seconds:.0f} s.")
    print(f"{before} were in the dataset at the kill. In all: {dict(counts)}")


if __name__ == "__main__":
    main()
