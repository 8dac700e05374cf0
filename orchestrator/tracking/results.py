"""Builds a report's input from a study's manifest and run records."""

import functools
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import soundfile

from ...reports import results
from ...reports.results import Compute
from ...search_spaces.ablations import BASELINE
from ..storage.run_records import (
    SIGNALS,
    RunRecord,
    RunSource,
    TrainingRecord,
    get_best_validation,
    get_sample_path,
    get_scores_name,
    get_tested_trainings,
)
from ..storage.stage_store import EMBEDDINGS, SCORES


def build_results(source: RunSource) -> results.StudyResults:
    return _ResultsBuilder(source, source.manifest, with_samples=True).build_results()


def build_baseline_results(source: RunSource) -> results.StudyResults:
    """Return the results of the baseline alone, without the search and the audio samples."""
    tables = [source.manifest["baseline"]["table"]]
    manifest = source.manifest | {"tables": tables, "search": None, "retuned": {}}
    return _ResultsBuilder(source, manifest, with_samples=False).build_results()


class _ResultsBuilder:
    def __init__(self, source: RunSource, manifest: dict[str, Any], with_samples: bool) -> None:
        self._source, self._manifest, self._get_record = source, manifest, source.get_record
        self._with_samples = with_samples
        self._get_run = functools.cache(self._read_run)

    def build_results(self) -> results.StudyResults:
        manifest = self._manifest
        searches = {search["id"]: search for search in manifest["retuned"].values()}
        searches |= {search["id"]: search for search in filter(None, [manifest["search"]])}
        records = [
            record for search in searches.values() for record in self._list_trial_records(search)
        ]
        records += [
            self._get_record(k) for t in manifest["tables"] for a in t["arms"] for k in a["runs"]
        ]
        return results.StudyResults(
            **manifest["about"],
            finished=manifest["state"] in ("complete", "failed"),
            metrics=[results.Metric(**metric) for metric in manifest["metrics"]],
            data=results.Data(**manifest["data"]),
            search=self._build_search(manifest["search"]) if manifest["search"] else None,
            retuned={
                name: self._build_search(search) for name, search in manifest["retuned"].items()
            },
            tables=[self._build_table(table) for table in manifest["tables"]],
            test_sets=[results.TestSet(**t) for t in manifest.get("test_sets", [{"name": ""}])],
            compute=summarize_compute_time([record for record in records if record]),
        )

    def _build_table(self, table: dict[str, Any]) -> results.Table:
        arms = [self._build_arm(arm) for arm in table["arms"]]
        cited = [results.CitedRow(**row) for row in table.get("cited", [])]
        return results.Table(**table | {"arms": arms, "cited": cited})

    def _list_trial_records(self, search: dict[str, Any]) -> list[RunRecord]:
        keys = (f"{search['id']}/{number}" for number in range(search["about"]["requested"]))
        return [record for key in keys if (record := self._get_record(key))]

    def _build_search(self, search: dict[str, Any]) -> results.Search:
        keys, rows = search["about"]["keys"], []
        for record in self._list_trial_records(search):
            trial = record["trial"]
            values = trial["params"] | trial["post_hoc"]
            started = [training for training in record["trainings"] if training["history"]]
            rows.append(
                {"trial": trial["number"], "state": _get_state(record), "error": trial["error"]}
                | {key: values.get(key) for key in keys}
                | dict(zip(search["columns"], trial["objectives"], strict=False))
                | {"epochs": len(started[-1]["history"]) if started else 0}
            )
        columns = ["trial", "state", *keys, *search["columns"], "epochs", "error"]
        numbers = {"trial": int, "epochs": int} | dict.fromkeys(search["columns"], float)
        # The object dtype keeps integers as integers in a column with missing values.
        trials = pd.DataFrame(rows, columns=columns, dtype=object).astype(numbers)
        # Format 1 also stores `maximise`, which is always true.
        about = {key: value for key, value in search["about"].items() if key != "maximise"}
        return results.Search(**about, trials=trials)

    def _build_arm(self, arm: dict[str, Any]) -> results.Arm:
        seeds = self._manifest["about"]["seeds"]
        runs = [
            replace(self._get_run(key), seed=seed)
            for key, seed in zip(arm["runs"], seeds, strict=True)
        ]
        is_baseline = arm["name"] == BASELINE
        audio_samples, embeddings, skipped_stages = [], None, []
        for key, run in zip(arm["runs"], runs, strict=True):
            record = self._get_record(key)
            skipped_stages = _list_skipped_stages(record) if record else skipped_stages
            showcase = record["showcase"] if record and self._with_samples else None
            if showcase and run.scores is not None:
                audio_samples = [
                    self._read_audio_sample(key, rank, mixture, target, run.scores)
                    for rank, (mixture, target) in showcase["clips"].items()
                ]
                if showcase["embeddings"]:
                    embeddings = self._source.read_artifact(key, EMBEDDINGS, pd.read_parquet)
                break
        return results.Arm(
            **{k: v for k, v in arm.items() if k not in ("name", "runs", "steps_per_epoch")},
            name=(is_baseline and self._manifest.get("label")) or arm["name"],
            steps=self._count_steps(arm),
            runs=runs,
            audio_samples=audio_samples,
            embeddings=embeddings,
            skipped_stages=skipped_stages,
            is_baseline=is_baseline,
        )

    def _count_steps(self, arm: dict[str, Any]) -> int | None:
        """Return the optimizer steps of `arm`, averaged over its finished seeds."""
        if not arm.get("steps_per_epoch"):
            return None
        totals = [
            sum(
                len(t["history"]) * steps
                for t, steps in zip(record["trainings"], arm["steps_per_epoch"], strict=False)
            )
            for record in map(self._get_record, arm["runs"])
            if record and record["test"]
        ]
        return round(np.mean(totals)) if totals else None

    def _read_audio_sample(
        self, key: str, rank: Any, mixture: int, target: int, scores: pd.DataFrame
    ) -> results.AudioSample:
        clip = (scores.mixture == mixture) & (scores.target == target)
        row = scores[clip & (scores.condition == "clean")].iloc[0]
        signals = [
            self._source.read_artifact(key, get_sample_path(rank, s), _read_wav) for s in SIGNALS
        ]
        return results.AudioSample(rank, mixture, target, row.speaker, row.si_snri, *signals)

    def _read_scores(self, key: str, name: str) -> pd.DataFrame:
        return self._source.read_artifact(key, name, pd.read_parquet).drop(columns="point")

    def _read_run(self, key: str) -> results.Run:
        if (record := self._get_record(key)) is None:
            return results.Run(0, "pending")
        used = get_tested_trainings(record)
        epochs = [{"stage": t["kind"], **row} for t in used for row in t["history"]]
        return results.Run(
            record["seed"],
            _get_state(record),
            record["error"],
            curves=pd.DataFrame(epochs) if epochs else None,
            validation=get_best_validation(record),
            scores=self._read_scores(key, SCORES) if record["test"] else None,
            further_scores={
                name: self._read_scores(key, get_scores_name(test["id"]))
                for name, test in record.get("further_tests", {}).items()
            },
            post_hoc=pd.DataFrame(record["post_hoc"]) if record["post_hoc"] else None,
        )


def _list_skipped_stages(record: RunRecord) -> list[str]:
    """Return the sections that configure a training, by its kind, which the model does not use."""
    sections = [key.split(".")[0] for key in record["settings"] if key.endswith(".train.epochs")]
    used = {training["kind"] for training in get_tested_trainings(record)}
    return [kind for kind in sections if kind not in used] if used <= set(sections) else []


def _read_wav(file: io.BytesIO) -> np.ndarray:
    """Decode a WAV file. The RIFF size is checked, since libsndfile accepts truncated files."""
    if int.from_bytes(file.getvalue()[4:8], "little") + 8 != len(file.getvalue()):
        raise ValueError("the file is truncated")
    return soundfile.read(file, dtype="float32")[0]


def _get_state(record: RunRecord) -> Any:
    return "pending" if record["state"] == "interrupted" else record["state"]


def summarize_compute_time(records: Sequence[RunRecord]) -> Compute:
    """Sum the time spent and saved. `records` has a run once for each of its uses."""
    trainings = [training for record in records for training in record["trainings"]]
    distinct = {training["id"]: training for training in trainings if training["history"]}
    spent_seconds = sum(map(_sum_seconds, distinct.values()))
    pruned = [
        training
        for record in records
        if record["state"] == "pruned"
        for training in record["trainings"]
        if training["history"] and "best_epoch" not in training
    ]
    hardware = sorted({r["test"]["hardware"] for r in records if r["test"] and r["trainings"]})
    tests = {record["test"]["id"]: record["test"] for record in records if record["test"]}
    stages = [*distinct.values(), *tests.values()]
    starts = [versions for stage in stages for versions in stage.get("versions", [])]
    names = dict.fromkeys(name for start in starts for name in start)
    return Compute(
        trainings=len(distinct),
        seconds=spent_seconds,
        seconds_shared=max(0.0, sum(map(_sum_seconds, trainings)) - spent_seconds),
        seconds_pruned=sum(_sum_seconds(t) * (t["epochs"] / len(t["history"]) - 1) for t in pruned),
        hardware=" or ".join(hardware),
        versions={
            name: sorted({start[name] for start in starts if name in start}) for name in names
        },
        unversioned_stages=sum(not stage.get("versions") for stage in stages),
    )


def _sum_seconds(training: TrainingRecord) -> float:
    return sum(row["seconds"] for row in training["history"])
