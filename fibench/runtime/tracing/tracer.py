"""A running `enable_tracing`: samples calls in memory, and writes them as workloads."""

import atexit
import multiprocessing.util
import os
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

import torch
from safetensors.torch import save

from fibench.dataset import Dataset
from fibench.dataset.calls import add_calls
from fibench.dataset.dataset import blob_path
from fibench.dataset.workload_check import broken_constraints, content_hash
from fibench.dataset.writing import write_file, write_new
from fibench.inputs.tensors import copyable
from fibench.runtime.config import TracingConfig, TracingConfigRegistry
from fibench.runtime.definitions import BoundCall, Entry
from fibench.runtime.host import is_capturing, warn_once
from fibench.runtime.session import Session
from fibench.runtime.signature import scalar_inputs
from fibench.runtime.tracing.sampler import Sample, Sampler
from fibench.schema import DTYPES, Definition, Workload
from fibench.schema.definition import bytes_of
from fibench.schema.record import digest

_tracers: "weakref.WeakSet[Tracer]" = weakref.WeakSet()


class Tracer(Session):
    def __init__(
        self,
        dataset: Dataset,
        configs: TracingConfigRegistry,
        flush_seconds: float,
        *,
        adapters: bool,
    ) -> None:
        super().__init__(dataset, adapters)
        self._configs, self._flush_seconds = configs, flush_seconds
        self._entries: dict[str, Entry] = {}
        self.reset()
        _tracers.add(self)
        _flush_when_process_ends()

    def reset(self) -> None:
        self._lock, self._filing = threading.RLock(), threading.RLock()
        self._timer: threading.Timer | None = None
        self._samplers: dict[str, Sampler] = {}

    def recorder(
        self, bound: BoundCall, inputs_of: Callable[..., Sequence[Any]] | None
    ) -> Callable[[Sequence[Any]], None] | None:
        """The function that records calls of this shape, or None if they are not recorded."""
        entry, call = bound.entry, bound.call
        name, config = entry.definition.name, self._configs.get(entry.definition.name)
        if not config or config.filter_policy == "keep_none" or 0 in call.axes.values():
            return None
        if not (entry.is_filed or config.create_definitions):
            return None
        saved = _saved_inputs(entry.with_rules, config)
        sizes = entry.with_rules.with_constants(call.axes)
        if sum(bytes_of(entry.with_rules.inputs[key], sizes) for key in saved) > config.max_bytes:
            warn_once(f"calls of {name} whose tensors exceed max_bytes are not recorded")
            return None
        # Two adapters may share a definition, and each bring its own baseline.
        both = (*self._entries.get(name, entry).solutions, *entry.solutions)
        self._entries[name] = entry._replace(solutions=tuple({s.name: s for s in both}.values()))

        def snapshot(args: Sequence[Any]) -> bytes:
            if not saved:
                return b""
            values = zip(
                entry.with_rules.inputs, inputs_of(*args) if inputs_of else args, strict=False
            )
            return save({key: _on_host(value) for key, value in values if key in saved})

        def record(args: Sequence[Any]) -> None:
            try:
                # Copying to the host would end the capture.
                is_readable = not (saved and is_capturing())
                with self._lock:
                    if name not in self._samplers:
                        self._samplers[name] = Sampler(config)
                    self._samplers[name].add(
                        call, (lambda: snapshot(args)) if is_readable else None
                    )
                    if not self._timer:
                        # A server ends by a signal, with no chance to write anything.
                        self._timer = threading.Timer(self._flush_seconds, self.flush, [True])
                        self._timer.daemon = True
                        self._timer.start()
            except Exception as error:
                warn_once(f"a call of {name} is not recorded: {error!r}")

        return record

    def stop(self) -> None:
        super().stop()
        self.flush()

    def flush(self, leave_room: bool = False) -> None:
        """Writes what has been recorded. What cannot be written is kept for the next flush."""
        with self._filing:
            # The host's calls wait for this part only, and never for the disk.
            with self._lock:
                if self._timer:
                    self._timer.cancel()
                self._timer = None
                due = {
                    name: [(sample, sample.calls) for sample in sampler.pin(leave_room=leave_room)]
                    for name, sampler in self._samplers.items()
                }
            for name, totals in due.items():
                try:
                    if (config := self._configs.get(name)) and totals:
                        news = [replace(s, calls=total - s.filed_calls) for s, total in totals]
                        with self.index.dataset.locked():
                            _file(self.index.dataset, self._entries[name], config, news)
                    for sample, total in totals:
                        sample.filed_calls = total
                except Exception as error:
                    warn_once(f"the calls of {name} are not saved: {error}")


def _saved_inputs(definition: Definition, config: TracingConfig) -> list[str]:
    policy = config.input_dump_policy
    tensors = {name: spec for name, spec in definition.inputs.items() if spec.shape is not None}
    if isinstance(policy, list):
        return [name for name in tensors if name in policy]
    integers = {name: spec for name, spec in tensors.items() if not DTYPES[spec.dtype].is_float}
    # Narrower integers are likely to be a model's quantised values.
    structure = [
        name
        for name, spec in integers.items()
        if spec.role == "structure" or (spec.role is None and spec.dtype in ("int32", "int64"))
    ]
    chosen = {"dump_all": tensors, "dump_int": integers, "dump_structure": structure}
    return list(chosen.get(policy, ()))


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return copyable(tensor.detach()).to("cpu", copy=True).contiguous()


def _file(dataset: Dataset, entry: Entry, config: TracingConfig, samples: list[Sample]) -> None:
    """Writes the definition, its solutions, the workloads and, last of all, their counts."""
    definition, name = entry.definition, entry.definition.name
    taken = {solution.name for solution in dataset.solutions(name)}
    if not entry.is_filed:
        write_new(dataset.definition_path(definition), definition.to_json(indent=True))
    for solution in entry.solutions:
        if solution.name not in taken:
            write_new(dataset.solution_path(definition, solution), solution.to_json(indent=True))

    filed, new = dataset.workloads(name), dataset.unfiled_workloads(name)
    known = {workload.uuid: workload.uuid for workload in filed}
    known |= {content_hash(w): w.uuid for w in filed}
    saved, counts = _saved_inputs(entry.with_rules, config), Counter[str]()
    for sample in samples:
        workload, path = _workload(definition, sample, saved)
        if not (found := known.get(workload.uuid) or known.get(content_hash(workload))):
            if sample.blob:
                write_file(dataset.root / path, sample.blob)
            if broken := broken_constraints(definition, workload, dataset.root):
                (dataset.root / path).unlink(missing_ok=True)
                warn_once(f"a call of {name} is not recorded: it {broken[0]}")
                continue
            new.append(workload)
            known[workload.uuid] = workload.uuid
        counts[found or workload.uuid] += sample.calls
    if new:
        dataset.append_workloads(definition, new, ".captured.jsonl")
    if counts:
        add_calls(dataset, definition, counts)


def _workload(definition: Definition, sample: Sample, saved: list[str]) -> tuple[Workload, str]:
    """A workload and its blob's path. Its uuid is a digest, so that processes and runs agree."""
    scalars = {name: source.to_dict() for name, source in scalar_inputs(sample.call).items()}
    content = [definition.name, sample.call.axes, scalars, sha256(sample.blob).hexdigest()]
    identity = uuid.UUID(digest(content), version=4)
    path = blob_path(definition, identity)
    inputs = {
        key: {"type": "safetensors", "path": f"./{path}", "tensor_key": key}
        if key in saved
        else scalars.get(key, {"type": "random"})
        for key, spec in definition.inputs.items()
        if spec.shape is not None or key in scalars
    }
    fields = {"axes": sample.call.axes, "inputs": inputs, "uuid": str(identity)}
    return Workload.model_validate(fields), path


def _flush_all() -> None:
    for tracer in list(_tracers):
        tracer.flush()


def _reset_in_child() -> None:
    for tracer in _tracers:
        tracer.reset()


def _flush_when_process_ends(_: object = None) -> None:
    """A process that `multiprocessing` forked ends without running `atexit`."""
    multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)


atexit.register(_flush_all)
os.register_at_fork(after_in_child=_reset_in_child)
multiprocessing.util.register_after_fork(_tracers, _flush_when_process_ends)
