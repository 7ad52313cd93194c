"""The ways in which a solution can fail, and the status that each is filed under."""

from fibench.schema import Correctness, Status

BROKEN_RULES = (
    *("input_modified", "lazy_output", "background_work", "cached_result"),
    *("tampering", "clock_mismatch", "impossible_time", "out_of_bounds"),
)
_FAULTS = ("exception", "crashed", "cuda_fault", "out_of_memory", "unsupported", "wrong_device")
STATUS_OF = {
    "compile_error": Status.COMPILE_ERROR,
    "bad_signature": Status.COMPILE_ERROR,
    "wrong_shape": Status.INCORRECT_SHAPE,
    "wrong_dtype": Status.INCORRECT_DTYPE,
    "mismatch": Status.INCORRECT_NUMERICAL,
    "stale_output": Status.INCORRECT_NUMERICAL,
    "timeout": Status.TIMEOUT,
    **dict.fromkeys((*_FAULTS, *BROKEN_RULES), Status.RUNTIME_ERROR),
}
WRONG_OUTPUTS = (Status.INCORRECT_SHAPE, Status.INCORRECT_DTYPE, Status.INCORRECT_NUMERICAL)
# This machine cannot run the solution, so no trace is written.
UNAVAILABLE = "unavailable"
# Those that a worker may report. Whether an output is right is for the judge to say.
REPORTED_REASONS = {UNAVAILABLE, *STATUS_OF} - {"mismatch", "stale_output"}


class Failure(Exception):
    def __init__(self, reason: str, message: str, correctness: Correctness | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.correctness = correctness
