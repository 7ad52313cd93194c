"""Which sets of input values a solution is checked on, and in which order."""

from typing import get_args

from fibench.evaluation.messages import Mode, Pass
from fibench.inputs.draw import Trial
from fibench.schema import Definition, Settings


class Trials:
    """Those of one pass over a workload. Each later `attempt` is timed on new values."""

    def __init__(
        self, definition: Definition, settings: Settings, pass_: Pass, *, on_gpu: bool, attempt: int
    ) -> None:
        self._prefix, self._attempt = "" if pass_ == "forward" else f"{pass_} ", attempt
        # Untimed calls need no values of their own, so both forward passes share theirs.
        self.first = [
            Trial(
                f"{'backward ' if pass_ == 'backward' else ''}first {index}", as_stored=index == 0
            )
            for index in range(settings.num_trials)
        ]
        # The backward pass's eager times already include the forward pass with autograd on.
        self.modes: tuple[Mode, ...] = get_args(Mode)[
            0 if on_gpu else 1 : 2 if pass_ == "autograd" else None
        ]
        self._small, self._large = definition.input_scales
        if settings.tolerance.is_fixed or settings.tolerance.truth:
            # Their limits are chosen for inputs of the usual size.
            self._large = 1

    def timed(self, mode: Mode, repeat: int = 0) -> Trial:
        """The values that one of the calls timed for `mode` is checked on."""
        scale = {"kernel_ms": self._small, "e2e_ms": self._large}.get(mode, 1)
        keeps_setup = mode in ("kernel_gpu_ms", "kernel_ms")
        name = f"{self._prefix}{mode} {self._attempt} {repeat}"
        return Trial(name, scale, base=self.first[-1] if keeps_setup else None)

    @property
    def usual(self) -> list[Trial]:
        """Those that every solution meets. More are drawn when a time is in doubt."""
        return [*self.first, *map(self.timed, self.modes)]
