"""Selects the run of a study whose model is loaded."""

from typing import Any, NamedTuple

from ...search_spaces.ablations import BASELINE
from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.errors import BadInput
from ...trainables.evaluation.validator import get_monitor_sign
from ..storage.run_records import (
    TABLE_RUNS_STATE,
    RunRecord,
    get_best_validation,
    get_tested_trainings,
)
from ..storage.stage_store import WEIGHTS
from ..storage.work_directory import WorkDirectory, open_study_storage

# The manifest, and the key, the record and the checkpoint URI of each run.
ArmRuns = tuple[dict[str, Any], list[tuple[str, RunRecord, str | None]]]


class SelectedRun(NamedTuple):
    key: str
    checkpoint: str
    recipe: str
    values: FlatConfig
    label: str


def select_run(name: str, arm: str, seed: int | None, arm_runs: ArmRuns) -> SelectedRun:
    """Select a run of `arm`. The best seed is chosen on validation, never by test scores."""
    manifest, runs = arm_runs
    finished = [run for run in runs if run[1]["test"]]
    if not (candidates := [run for run in finished if seed in (None, run[1]["seed"])]):
        seeds = ", ".join(str(record["seed"]) for _, record, _ in finished)
        description = "model" if seed is None else f"model of seed {seed}"
        raise BadInput(
            f"{name} has no finished {description} for {arm} (finished: {seeds or 'none'})"
        )
    about = manifest["about"]
    key, record, checkpoint = min(
        candidates, key=lambda run: _get_monitor_value(run[1], about["monitors"])
    )
    label = f"{name}, {arm}, seed {record['seed']}"
    if not checkpoint:
        raise BadInput(f"{label}: its weights were not kept")
    return SelectedRun(
        key, checkpoint, record.get("recipe", about["recipe"]), record["settings"], label
    )


def read_stored_runs(name: str, work_directory: WorkDirectory, arm: str) -> ArmRuns | None:
    """Read the records that the study's last run stored at its end, or return None."""
    if name not in work_directory.list_studies():
        return None
    files, study_store = open_study_storage(work_directory, name)
    if not (stored := study_store.read_shared_state(TABLE_RUNS_STATE, ignore_damage=True)):
        return None
    keys = get_arm_run_keys(stored["manifest"], arm)
    records = [stored["records"][key] for key in keys]
    trainings = (get_tested_trainings(record)[-1] for record in records)
    uris = (files.get_uri(f"{t['kind']}/{t['id']}/{WEIGHTS}") for t in trainings)
    return stored["manifest"], list(zip(keys, records, uris, strict=True))


def get_arm_run_keys(manifest: dict[str, Any], name: str) -> list[str]:
    if name in (BASELINE, manifest.get("label")) and manifest.get("baseline"):
        return manifest["baseline"]["table"]["arms"][0]["runs"]
    arms = {
        f"{table['name']}/{arm['name']}": arm
        for table in manifest["tables"]
        for arm in table["arms"]
        if arm.get("kind", "trained") == "trained"
    }
    matches = {
        full_name: arm["runs"]
        for full_name, arm in arms.items()
        if name in (full_name, arm["name"])
    }
    if arms and not matches:
        raise BadInput(f"unknown arm {name!r}; expected one of {', '.join(map(repr, arms))}")
    if len({tuple(keys) for keys in matches.values()}) > 1:
        raise BadInput(f"{name!r} is in several tables; use one of {', '.join(map(repr, matches))}")
    return next(iter(matches.values()), [])


def _get_monitor_value(record: RunRecord, monitors: dict[str, str]) -> float:
    kind = get_tested_trainings(record)[-1]["kind"]
    key = "train.monitor" if kind == "train" else f"{kind}.train.monitor"
    monitor = record["settings"].get(key, monitors[kind])  # an arm may override it
    return get_monitor_sign(monitor) * get_best_validation(record)[monitor]
