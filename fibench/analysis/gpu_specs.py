"""The peak rates on NVIDIA's data sheets, for reading traces without the GPU at hand."""

import re
from typing import NamedTuple


class Peaks(NamedTuple):
    tflops: float
    """The rate of dense 16-bit tensor arithmetic: half the figure quoted with sparsity."""
    terabytes_per_s: float


PEAKS = {
    "NVIDIA A100-SXM4-80GB": Peaks(312, 2.039),
    "NVIDIA H100 80GB HBM3": Peaks(989, 3.35),
    "NVIDIA H100 NVL": Peaks(835, 3.9),
    "NVIDIA H200": Peaks(989, 4.8),
}
ANY_GPU = Peaks(5000, 20)
# The fastest variant of each model, such as the 3090 Ti, and the B200 of a GB200.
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
    """An upper bound on a GPU's peaks, even if its name is abbreviated or unknown."""
    models = (p for model, p in _MODELS.items() if re.search(rf"{model}(?!\d)", hardware, re.I))
    return PEAKS.get(hardware) or next(models, ANY_GPU)
