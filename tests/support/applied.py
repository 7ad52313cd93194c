"""Definitions and functions that the tests of applying and of tracing both call."""

import torch

import fibench
from tests.support.toys import define

GATHER = define(
    "gather",
    {"x": "float32 rows 256", "order": {"is": "int64 rows", "role": "structure"}},
    {"y": "float32 rows 256"},
    "def run(x, order):\n    return x[order]\n",
)
SHIFT = define(
    "shift",
    {"x": "float32 rows 256", "by": "float32 scalar"},
    {"y": "float32 rows 256"},
    "def run(x, by):\n    return x + by\n",
)


def times_source(factor):
    return f"def run(x):\n    return x * {factor}\n"


@fibench.apply("double")
def double(x):
    return x * 2


def ones(rows=16, **options):
    return torch.ones(rows, 256, **options)
