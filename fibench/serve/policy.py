"""The server's own settings and limits, and the job that a submission gets within them."""

from dataclasses import dataclass
from pathlib import Path

from fibench.dataset.query import select_workloads
from fibench.errors import FibenchError
from fibench.evaluation.config import effective_settings, settings_from
from fibench.schema import Definition, Settings, Workload
from fibench.schema.solution import BASELINE_AUTHOR
from fibench.serve.dataset_cache import DatasetCache
from fibench.serve.models import Submission

# Any other setting, and a known seed, could buy a place on the leaderboard.
_HARMLESS = {"timeout", "backward"}


@dataclass(frozen=True)
class JobSpec:
    definition: Definition
    workloads: list[Workload]
    unknown_uuids: list[str]
    settings: Settings
    seed: int | None


@dataclass(frozen=True)
class Policy:
    settings: Settings
    config: Path | None
    save: bool
    allow_loose: bool
    """The leaderboard counts passes under a looser tolerance than the definition's."""
    max_queue: int
    max_body_bytes: int

    def saves(self, submission: Submission) -> bool:
        is_plain = submission.seed is None and submission.settings.keys() <= _HARMLESS
        # Everyone's speedups are measured against this author.
        is_baseline = submission.solution.author == BASELINE_AUTHOR
        return self.save and submission.save and is_plain and not is_baseline

    def job_spec(self, submission: Submission, cache: DatasetCache) -> JobSpec:
        definition = cache.definition(submission.solution.definition, status=400)
        filed = cache.workloads(definition.name)
        uuids = dict.fromkeys(submission.workload_uuids or ())
        selected = select_workloads(definition, filed, dict.fromkeys(submission.workloads or ()))
        wanted = {*uuids, *(workload.uuid for workload in selected)}
        chosen = [workload for workload in filed if not wanted or workload.uuid in wanted]
        known = {workload.uuid for workload in chosen}
        unknown = [uuid for uuid in uuids if uuid not in known]
        settings = self._settings(submission, definition) if submission.settings else self.settings
        return JobSpec(definition, chosen, unknown, settings, submission.seed)

    def _settings(self, submission: Submission, definition: Definition) -> Settings:
        asked = settings_from(submission.settings, "settings")
        own = effective_settings(definition, self.settings, self.config)
        if "timeout" in asked.model_fields_set and asked.timeout > own.timeout:
            raise FibenchError(f"settings: this server's timeout is at most {own.timeout:g} s")
        if own.backward and asked.backward is False:
            raise FibenchError("settings: this server checks the gradients of every solution")
        return self.settings.overridden_by(asked)
