"""Times `avsweep report` on two large studies, whose scores are simulated and put into MLflow."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from command import time_command

from avsweep.orchestrator.driver.study_runner import run_study
from avsweep.orchestrator.planning.study_plan import StudyPlan
from avsweep.orchestrator.stages.builder import StageBuilder
from avsweep.orchestrator.storage.stage_store import (
    AUDIO_SAMPLES,
    EMBEDDINGS,
    EVALUATE,
    SCORES,
    WEIGHTS,
    Stage,
    StageStore,
)
from avsweep.orchestrator.storage.study_store import Trial
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.orchestrator.versions import get_avsweep_version, get_library_versions
from avsweep.search_spaces.loader import load_study

COMMON = "recipe: gaanet\npreset: tiny\ndata: {path: synthetic}\ntrain: {epochs: 50}\n"
STUDIES = {
    "1,001 trials": "search: {trials: 1001, space: {train.lr: {low: 1e-4, high: 1}}}",
    "12 arms x 5 seeds x 4 test sets x 6,000 clips": "seeds: 5\nablations: {t: {grid: "
    "{model.gga: [false, true], model.amf: [false, true], model.n1: [1, 2, 3]}}}\n"
    "evaluate.test_sets: {a: {}, b: {noise: simulated}, c: {rirs: simulated}, d: {mixtures: 9}}",
}
VERSIONS = {"avsweep": get_avsweep_version()} | get_library_versions()
MIXTURES, SPEAKERS = 3000, 100
random = np.random.default_rng(0)
TALKERS = [[f"s{n}" for n in random.choice(SPEAKERS, 2, replace=False)] for _ in range(MIXTURES)]
CLIPS = pd.DataFrame(
    {"point": 0, "mixture": n, "target": t, "speaker": pair[t], "talkers": pair}
    | {"ratio_db": random.uniform(-5, 5), "condition": "clean"}
    for n, pair in enumerate(TALKERS)
    for t in (0, 1)
)


def simulate_stage(stage: Stage, store: StageStore) -> None:
    store.begin_stage(stage, VERSIONS)
    if stage.is_training:
        columns = ["train_loss", "loss", "si_snr", "si_snri", "si_sdr", "lr", "seconds"]
        rows = pd.DataFrame(random.random((stage.epochs, len(columns))), columns=columns)
        store.write_history(stage, rows.assign(epoch=rows.index + 1).to_dict("records"))
        store.write_artifact(stage, WEIGHTS, b"")
        store.mark_done(stage, {"best_epoch": stage.epochs})
    elif stage.kind == EVALUATE:
        names = [*stage.spec["metrics"], "si_snri_wrong_lips"]
        scores = {name: random.normal(random.random(), 1, len(CLIPS)) for name in names}
        if stage.spec["split"] == "test":
            store.write_artifact(stage, SCORES, CLIPS.assign(**scores).to_parquet())
        means = {name: values.mean() for name, values in scores.items()}
        store.mark_done(stage, {"means": [means], "hardware": "none"})
    else:
        signals = {rank: random.normal(size=(3, 32_000)) for rank in stage.spec["clips"]}
        np.savez(store.get_uri(stage, AUDIO_SAMPLES), **signals)
        vectors = list(random.normal(size=(200, 512)))
        tokens = pd.DataFrame({"speaker": CLIPS.speaker[:200], "vector": vectors})
        store.write_artifact(stage, EMBEDDINGS, tokens.to_parquet())
        store.mark_done(stage, {"clips": stage.spec["clips"], "embeddings": True})


def fill_store(file: Path, directory: WorkDirectory) -> None:
    study = load_study(file)
    plan = StudyPlan(StageBuilder(study, directory, None))
    store, search = plan.builder.store, plan.search
    for number in range(search.remaining_count if search else 0):
        search.trials.append(trial := Trial(number, {"train.lr": random.uniform(1e-4, 1)}))
        evaluation = search.build_evaluation_stage(trial.params, "")
        for stage in (*evaluation.upstream, evaluation):
            simulate_stage(stage, store)
        search.finalize_trial(trial)
        search.save_trial(trial)
    plan.refresh()
    while stages := [stage for stage in plan.list_table_stages() if not store.is_done(stage)]:
        for stage in stages:
            simulate_stage(stage, store)
        plan.refresh()
    run_study(study, directory, None)


def main() -> None:
    for label, text in STUDIES.items():
        with tempfile.TemporaryDirectory() as name:
            Path(name, "study.yaml").write_text(COMMON + text)
            fill_store(Path(name, "study.yaml"), WorkDirectory(Path(name)))
            seconds = time_command("report", "study", "--dir", name, "--out", Path(name, "out"))
            rows = {path.name: len(pd.read_csv(path)) for path in Path(name, "out").rglob("*.csv")}
            print(f"{label}: {seconds:.1f} s; rows: {rows}")


if __name__ == "__main__":
    main()
