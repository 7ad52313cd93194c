"""The least time that a GPU needs for some work. It errs towards believing a measurement."""

import re

from fibench.analysis.figures import PEAKS, Peaks
from fibench.analysis.prediction.work import Work
from fibench.schema import Definition
from fibench.schema.dtypes import DTYPES

HEADROOM = 1.25
"""A card may run above its data sheet's clock."""
CACHE_BYTES, CACHE_SPEEDUP = 128 * 2**20, 5
"""A warm call finds some of its data in the L2 cache."""
ANY_GPU = Peaks(5000, 20)

# For names that `PEAKS` lacks: the fastest variant of each model.
_MODELS = {
    "2080 ?Ti": Peaks(114, 0.616),
    "RTX ?3090": Peaks(160, 1.008),
    "RTX ?4090": Peaks(330, 1.008),
    "A100": PEAKS["NVIDIA A100-SXM4-80GB"],
    "H100": Peaks(989, 3.9),
    "H200": PEAKS["NVIDIA H200"],
    "B200": Peaks(2500, 8),
}


def peaks_of(hardware: str) -> Peaks:
    models = (p for model, p in _MODELS.items() if re.search(rf"{model}(?!\d)", hardware, re.I))
    return PEAKS.get(hardware) or next(models, ANY_GPU)


def least_ms(work: Work, peaks: Peaks, definition: Definition | None) -> float:
    arithmetic = work.flops / (peaks.tflops * _narrow_type_speedup(definition))
    uncached = max(work.bytes - CACHE_BYTES, work.bytes / CACHE_SPEEDUP)
    return max(arithmetic, uncached / peaks.terabytes_per_s) / 1e9 / HEADROOM


def _narrow_type_speedup(definition: Definition | None) -> int:
    """Peaks are for 16 bits, and double as the width halves. An unknown type may be narrowest."""
    dtypes = {spec.dtype for spec in definition.inputs.values()} if definition else {*DTYPES}
    if dtypes & {"float4_e2m1", "uint8"}:
        return 4
    return 2 if any(DTYPES[dtype].itemsize == 1 for dtype in dtypes - {"bool"}) else 1
