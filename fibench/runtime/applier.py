"""An enabled `apply`: the evidence, the built solutions and the choices made so far."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fibench.dataset import Dataset
from fibench.runtime.calls import Call, is_capturing, warn_once
from fibench.runtime.choosing import Explanation, choose
from fibench.runtime.config import ApplyConfigRegistry
from fibench.runtime.evidence import Evidence, Point
from fibench.runtime.launching import Launch
from fibench.runtime.loading import Loaded, load
from fibench.runtime.shelf import Entry, Shelf
from fibench.runtime.states import States, upkeep_ms
from fibench.runtime.switch import Session
from fibench.schema import Definition
from fibench.schema.definition import differentiable
from fibench.timing.device import hardware_name

_REMEMBERED_CHOICES = 1000
_REMEMBERED_LAUNCHES = 4096


class Applier(Session):
    role = "applier"

    def __init__(self, dataset: Dataset, configs: ApplyConfigRegistry, *, adapters: bool) -> None:
        super().__init__(adapters)
        self.shelf, self._configs = Shelf(dataset), configs
        self.history: deque[Explanation] = deque(maxlen=_REMEMBERED_CHOICES)
        self._evidence: dict[tuple[str, str], Evidence] = {}
        self._states: dict[tuple[Any, ...], States] = {}
        self._capturable: dict[tuple[Any, ...], Launch] = {}
        self._unusable: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """Why, by definition and solution. Two definitions may each have a solution of one name."""
        if any(c and c.aot_ratio for c in (configs.default, *configs.per_definition.values())):
            for name in self.shelf.definitions:
                self._build_ahead(self.shelf.find(name))

    def evidence(self, entry: Entry, device: torch.device) -> Evidence | None:
        """None for a definition that the configuration leaves alone."""
        key, dataset = (entry.definition.name, hardware_name(device)), self.shelf.dataset
        if key not in self._evidence and (config := self._configs.get(key[0])):
            self._evidence[key] = Evidence(dataset, entry.definition, key[1], config)
            for problem in dataset.new_problems():
                warn_once(problem)
        return self._evidence.get(key)

    def explain(
        self, entry: Entry, call: Call, values: Sequence[Any], *, owns_structure: bool
    ) -> Explanation:
        name = entry.definition.name
        refused = partial(Explanation, name, axes=call.axes)
        if not entry.is_filed:
            return refused("the dataset has no such definition; tracing creates it")
        if not (evidence := self.evidence(entry, call.device)):
            return refused("the configuration leaves this definition out")
        if novelty := _novelty(entry.ruled, call, values):
            return refused(f"{novelty}, which no evaluation covers")
        is_trusted = evidence.config.trust_versions or owns_structure
        return choose(
            evidence,
            call.axes,
            Point.of(call.axes, call.scalars),
            needs_gradients=needs_gradients(values),
            baselines=entry.baselines,
            unusable=self._unusable[name],
            upkeep_ms=partial(upkeep_ms, entry.ruled, values, is_trusted),
        )

    def launch(
        self, entry: Entry, call: Call, values: Sequence[Any], *, owns_structure: bool
    ) -> tuple[Launch, str] | None:
        """How to run the best solution that builds, and its name."""
        decide = partial(self.explain, entry, call, values, owns_structure=owns_structure)
        choice = decide()
        # A warm-up may run in another of torch's modes than the capture, as the compiler's does.
        kind = (entry.definition.name, call.device, call.has_outputs, needs_gradients(values))
        shape = (*kind, *call.axes.values(), *call.scalars.values())
        if is_capturing():
            warm = None if owns_structure else self._capturable.get((choice.solution, *shape))
            return (warm, choice.solution) if warm and choice.solution else None
        evidence, kernel = self.evidence(entry, call.device) if choice.solution else None, None
        while evidence and choice.solution:
            if kernel := self._load(evidence, choice.solution, call.device):
                break
            choice = decide()
        self.history.append(choice)
        if not (evidence and kernel and choice.solution and choice.workload):
            return None
        if call.device.type == "cuda" and not choice.is_capturable:
            kernel.fence(call.device)
        with_state = None
        # Under autograd a state is part of one call's graph, so each call makes its own.
        if kernel.has_setup and not needs_gradients(values):
            roles = entry.ruled.roles(choice.workload).values()
            key = (kernel, torch.is_inference_mode_enabled(), *roles)
            if key not in self._states:
                self._states[key] = States(kernel, entry.ruled, choice.workload)
            with_state = partial(
                self._states[key].run,
                owner=object(),
                workload=choice.workload,
                trust_versions=evidence.config.trust_versions or owns_structure,
            )
        # An adapter's tables last only until the next shape, and a graph would point at them.
        is_capturable = choice.is_capturable and not owns_structure
        launch = Launch(
            kernel,
            entry.ruled,
            call,
            with_state,
            is_capturable=is_capturable,
            needs_gradients=needs_gradients(values),
        )
        if is_capturable and not kernel.has_setup:
            if len(self._capturable) >= _REMEMBERED_LAUNCHES:
                del self._capturable[next(iter(self._capturable))]
            self._capturable[choice.solution, *shape] = launch
        return launch, choice.solution

    def give_up(self, definition: str, solution: str, error: Exception) -> None:
        cause = f"raised {type(error).__name__} here: {error}"[:500]
        self._unusable[definition][solution] = cause
        warn_once(f"{solution} {cause}. It is no longer applied")

    def close(self) -> None:
        self._states.clear()

    def _load(self, evidence: Evidence, name: str, device: torch.device) -> Loaded | None:
        try:
            return load(evidence.solutions[name], evidence.definition, device)
        except Exception as error:
            self.give_up(evidence.definition.name, name, error)
            return None

    def _build_ahead(self, entry: Entry) -> None:
        """Builds the configured share of the winners, those with the most wins first."""
        config, has_gpu = self._configs.get(entry.definition.name), torch.cuda.is_available()
        device = torch.empty(0, device="cuda" if has_gpu else "cpu").device
        if not (config and config.aot_ratio and (evidence := self.evidence(entry, device))):
            return
        wins = Counter(
            choose(evidence, {}, point, needs_gradients=False, unusable={}).solution
            for point in evidence.forward.passes
        )
        winners = [name for name, _ in wins.most_common() if name]
        for name in winners[: math.ceil(len(winners) * config.aot_ratio)]:
            self._load(evidence, name, device)


def _novelty(definition: Definition, call: Call, values: Sequence[Any]) -> str | None:
    """How a call that fits its definition is still unlike the evaluator's."""
    pairs = zip(definition.inputs | definition.outputs, values, strict=False)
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
    if torch.is_autocast_enabled(call.device.type):
        return "autocast is on"
    # A solution's `torch.empty(...)` would have another type than the one it passed with.
    if torch.get_default_dtype() != torch.float32:
        return f"the default dtype is {torch.get_default_dtype()}"
    return None


def needs_gradients(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)
