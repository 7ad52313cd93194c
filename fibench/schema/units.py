"""Times and speedups for people to read, to the three digits that a repeat reproduces."""

import math


def duration(ms: float | None) -> str:
    if ms is None or math.isnan(ms):
        return "-"
    value, unit = (ms * 1e3, "µs") if ms < 1 else (ms, "ms") if ms < 1e3 else (ms / 1e3, "s")
    return f"{figure(value)} {unit}"


def factor(speedup: float | None) -> str:
    return "-" if speedup is None or math.isnan(speedup) else f"{figure(speedup)}x"


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
