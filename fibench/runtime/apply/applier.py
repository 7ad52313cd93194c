"""A running `enable_apply`: its results, its built solutions and the choices made so far."""

import math
from collections import Counter, defaultdict, deque
from functools import partial
from typing import Any

import torch

from fibench.dataset import Dataset
from fibench.runtime.apply.launcher import Launcher
from fibench.runtime.apply.loader import LoadedKernel, load
from fibench.runtime.apply.results import Point, ResultIndex
from fibench.runtime.apply.selection import Explanation, choose
from fibench.runtime.apply.setup_cache import SetupCache, validation_ms
from fibench.runtime.config import ApplyConfigRegistry
from fibench.runtime.definitions import BoundCall, Entry
from fibench.runtime.host import is_capturing, warn_once
from fibench.runtime.session import Session
from fibench.runtime.signature import needs_gradients
from fibench.schema.definition import differentiable
from fibench.timing.device import hardware_name

_REMEMBERED_CHOICES = 1000
_REMEMBERED_LAUNCHES = 4096


class Applier(Session):
    def __init__(self, dataset: Dataset, configs: ApplyConfigRegistry, *, adapters: bool) -> None:
        super().__init__(dataset, adapters)
        self._configs = configs
        self.history: deque[Explanation] = deque(maxlen=_REMEMBERED_CHOICES)
        self._results: dict[tuple[str, str], ResultIndex] = {}
        self._setup_caches: dict[tuple[Any, ...], SetupCache] = {}
        self._capturable: dict[tuple[Any, ...], Launcher] = {}
        self._unusable: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """Why, by definition and solution. Two definitions may each have a solution of one name."""
        if any(c and c.aot_ratio for c in (configs.default, *configs.per_definition.values())):
            for name in self.index.definitions:
                self._build_ahead(self.index.find(name))

    def results(self, entry: Entry, device: torch.device) -> ResultIndex | None:
        """The definition's results on this device, or None if the configuration leaves it out."""
        key, dataset = (entry.definition.name, hardware_name(device)), self.index.dataset
        if key not in self._results and (config := self._configs.get(key[0])):
            self._results[key] = ResultIndex(dataset, entry.definition, key[1], config)
            for problem in dataset.new_problems():
                warn_once(problem)
        return self._results.get(key)

    def explain(self, bound: BoundCall) -> Explanation:
        """Chooses a solution, or the original function."""
        entry, call, values, owns_structure = bound
        name = entry.definition.name
        refused = partial(Explanation, name, axes=call.axes)
        if not entry.is_filed:
            return refused("the dataset has no such definition; tracing creates it")
        if not (results := self.results(entry, call.device)):
            return refused("the configuration leaves this definition out")
        if case := _unevaluated_case(bound):
            return refused(f"{case}, which no evaluation covers")
        is_trusted = results.config.trust_versions or owns_structure
        return choose(
            results,
            call.axes,
            Point.of(call.axes, call.scalars),
            needs_gradients=needs_gradients(values),
            baselines=entry.baselines,
            unusable=self._unusable[name],
            validation_ms=partial(validation_ms, entry.with_rules, values, is_trusted),
        )

    def launcher(self, bound: BoundCall) -> Launcher | None:
        """The launcher of the best solution that builds."""
        (entry, call, values, owns_structure), choice = bound, self.explain(bound)
        # A warm-up may run in another of torch's modes than the capture, as the compiler's does.
        kind = (entry.definition.name, call.device, call.has_outputs, needs_gradients(values))
        shape = (*kind, *call.axes.values(), *call.scalars.values())
        if is_capturing():
            return None if owns_structure else self._capturable.get((choice.solution, *shape))
        results, kernel = self.results(entry, call.device) if choice.solution else None, None
        while results and choice.solution:
            if kernel := self._load(results, choice.solution, call.device):
                break
            choice = self.explain(bound)
        self.history.append(choice)
        if not (results and kernel and choice.solution and choice.workload):
            return None
        if call.device.type == "cuda" and not choice.is_capturable:
            kernel.synchronize_calls(call.device)
        with_state = None
        # Under autograd a state is part of one call's graph, so each call makes its own.
        if kernel.has_setup and not needs_gradients(values):
            roles = entry.with_rules.roles(choice.workload).values()
            key = (kernel, torch.is_inference_mode_enabled(), *roles)
            if key not in self._setup_caches:
                self._setup_caches[key] = SetupCache(kernel, entry.with_rules, choice.workload)
            with_state = partial(
                self._setup_caches[key].run,
                owner=object(),
                workload=choice.workload,
                trust_versions=results.config.trust_versions or owns_structure,
            )
        # An adapter's tables last only until the next shape, and a graph would point at them.
        is_capturable = choice.is_capturable and not owns_structure
        launcher = Launcher(kernel, choice.solution, bound, with_state, is_capturable=is_capturable)
        if is_capturable and not kernel.has_setup:
            if len(self._capturable) >= _REMEMBERED_LAUNCHES:
                del self._capturable[next(iter(self._capturable))]
            self._capturable[choice.solution, *shape] = launcher
        return launcher

    def disable(self, definition: str, solution: str, error: Exception) -> None:
        cause = f"raised {type(error).__name__} here: {error}"[:500]
        self._unusable[definition][solution] = cause
        warn_once(f"{solution} {cause}. It is no longer applied")

    def stop(self) -> None:
        super().stop()
        self._setup_caches.clear()

    def _load(self, results: ResultIndex, name: str, device: torch.device) -> LoadedKernel | None:
        try:
            return load(results.solutions[name], results.definition, device)
        except Exception as error:
            self.disable(results.definition.name, name, error)
            return None

    def _build_ahead(self, entry: Entry) -> None:
        """Builds the configured share of the winners, those with the most wins first."""
        config, has_gpu = self._configs.get(entry.definition.name), torch.cuda.is_available()
        device = torch.empty(0, device="cuda" if has_gpu else "cpu").device
        if not (config and config.aot_ratio and (results := self.results(entry, device))):
            return
        wins = Counter(
            choose(results, {}, point, needs_gradients=False, unusable={}).solution
            for point in results.forward.passes
        )
        winners = [name for name, _ in wins.most_common() if name]
        for name in winners[: math.ceil(len(winners) * config.aot_ratio)]:
            self._load(results, name, device)


def _unevaluated_case(bound: BoundCall) -> str | None:
    """How a call that fits its definition still differs from every call that is evaluated."""
    definition = bound.entry.with_rules
    pairs = zip(definition.inputs | definition.outputs, bound.values, strict=False)
    tensors = {name: value for name, value in pairs if isinstance(value, torch.Tensor)}
    checked = differentiable(definition.inputs)
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            return f"{name} is not contiguous"
        if needs_gradients([tensor]) and name not in checked:
            return f"{name} needs a gradient"
        is_updated = name in definition.inputs and definition.inputs[name].in_place
        if is_updated and sum(tensor is other for other in tensors.values()) > 1:
            return f"{name} is updated and is also another argument"
    if torch.is_autocast_enabled(bound.call.device.type):
        return "autocast is on"
    # A solution's `torch.empty(...)` would have another type than the one it passed with.
    if torch.get_default_dtype() != torch.float32:
        return f"the default dtype is {torch.get_default_dtype()}"
    return None
