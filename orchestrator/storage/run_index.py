"""The index by which `logs` and `stop` find a study's trials, arms and stages without planning."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from ...search_spaces.errors import BadInput
from ...search_spaces.validation import format_unknown_name
from .study_store import StudyStore

_STATE_NAME = "run_index"
_MAIN_SEARCH = "search"


class IndexedRun(TypedDict):
    """A trial, or an arm with one seed. The keys are stored."""

    arms: list[str]  # as `TABLE/ARM`; for a trial, its search
    trial: int | None
    seed: int
    stages: list[str]  # their directories


@dataclass
class RunIndex:
    """The field names are stored in `run_index.json`."""

    runs: dict[str, IndexedRun] = field(default_factory=dict)  # by the run's key
    logs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `title` and the `write_count` of each stage's log, by the stage's directory."""

    @classmethod
    def read(cls, study_store: StudyStore) -> RunIndex:
        return cls(**study_store.read_shared_state(_STATE_NAME, {}, ignore_damage=True))

    def write(self, study_store: StudyStore) -> None:
        state = {"runs": self.runs.copy(), "logs": self.logs.copy()}  # other threads add entries
        study_store.write_shared_state(_STATE_NAME, state)

    def select_runs(self, trial: int | None, arm: str | None, seed: int | None) -> list[str]:
        """Return the keys of the matching runs. With `trial`, `arm` selects a retuned search."""
        if trial is not None and seed is not None:
            raise BadInput("--seed selects a run of an arm; omit it with --trial")
        runs = {k: r for k, r in self.runs.items() if (r["trial"] is None) == (trial is None)}
        if not runs:
            raise BadInput(f"no {'arm' if trial is None else 'trial'} of the study has started")
        if arm := arm or (None if trial is None else _MAIN_SEARCH):
            names = {name for run in runs.values() for name in run["arms"]}
            matches = {name for name in names if name == arm or name.endswith(f"/{arm}")}
            if not matches:
                raise BadInput(format_unknown_name("arm", arm, names))
            runs = {key: run for key, run in runs.items() if matches.intersection(run["arms"])}
        option, number = ("seed", seed) if trial is None else ("trial", trial)
        if keys := [key for key, run in runs.items() if number in (None, run[option])]:
            return keys
        numbers = sorted({run[option] or 0 for run in runs.values()})
        known = (
            f"{numbers[0]} to {numbers[-1]}" if trial is not None else ", ".join(map(str, numbers))
        )
        raise BadInput(f"there is no {option} {number}; expected {known}")
