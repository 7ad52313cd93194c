"""How near a result comes to what its GPU can do."""

from pydantic import NonNegativeFloat

from fibench.schema.record import Record


class Roofline(Record):
    """Rates are computed from `kernel_gpu_ms`. A CPU uses `kernel_ms`, and has no peaks."""

    achieved_tflops: NonNegativeFloat | None = None
    achieved_gigabytes_per_s: NonNegativeFloat | None = None
    bound: str | None = None
    """`compute` or `memory`: whichever takes longer at its peak."""
    speed_of_light: NonNegativeFloat | None = None
    """The time at that peak, divided by the measured time."""
    peak_tflops: NonNegativeFloat | None = None
    peak_gigabytes_per_s: NonNegativeFloat | None = None
    counted_by: str | None = None
    """`hook` if the `cost` hook counted the work, or `reference` if it was estimated."""
