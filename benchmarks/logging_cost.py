"""What logging costs at its defaults, and how soon `avsweep debug` reaches its first step.

Steps: one training of GAANet `small` in the stage runner logs every second step. The cost of a
logged step is its median difference from the step before it. At the default, one step in
`log_every_steps` has that cost.

Trials: all that logging adds to a trial is timed directly. The worker writes step metrics and
validation clips. Background threads write the log and copy everything to MLflow: for `small` after
each epoch, and for `tiny`, which ends within one of their intervals, once.
"""

import subprocess
import time
from pathlib import Path

import numpy as np
from command import AVSWEEP, create_scratch_study

from avsweep.orchestrator.execution.messages import StageEvent, StageRequest
from avsweep.orchestrator.execution.stage_logs import StageLogWriter
from avsweep.orchestrator.execution.stage_runner import StageCallback, StageRunner
from avsweep.orchestrator.execution.training_outputs import TrainingOutputWriter
from avsweep.orchestrator.planning.study_plan import StudyPlan
from avsweep.orchestrator.stages.builder import StageBuilder
from avsweep.orchestrator.stages.study_loader import open_study
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.orchestrator.tracking.client import MlflowConnection
from avsweep.orchestrator.tracking.run_specs import iter_run_specs
from avsweep.orchestrator.tracking.stage_outputs import StageOutputWriter
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.settings import TrainSettings
from avsweep.trainables.training.trainer import EpochOutputs

STUDY = "recipe: gaanet\npreset: small\ndata: {path: synthetic, split_by: utterance}\n"
DEFAULT_INTERVAL = TrainSettings().log_every_steps
ALTERNATING = "train={epochs: 1, steps_per_epoch: 301, log_every_steps: 2}"


class StepTimer(StageCallback):
    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_step(self, epoch: float) -> None:
        self.timestamps.append(time.perf_counter())


def build_plan(study: Path, overrides: list[str], directory: Path) -> StudyPlan:
    loaded_study = open_study(str(study), overrides)
    return StudyPlan(StageBuilder(loaded_study, WorkDirectory(directory), None))


def time_steps(plan: StudyPlan) -> tuple[float, float]:
    """Return the median seconds of a step that is not logged, and what logging adds to one."""
    runner = StageRunner(plan.builder.store, plan.builder.indexes, DistributedContext())
    runner.run(StageRequest(plan.list_stages()[0]), timer := StepTimer())
    seconds = np.diff(timer.timestamps)  # from step 2
    logged, plain = seconds[2::2], seconds[1:-1:2]
    return float(np.median(plain)), float(np.median(logged - plain))


def time_trial_outputs(plan: StudyPlan, syncs_each_epoch: bool) -> tuple[float, float]:
    """Return the seconds of the worker and of the threads, for outputs of a real trial's sizes."""
    store, stage, (spec,) = plan.builder.store, plan.list_stages()[0], iter_run_specs(plan)
    client = MlflowConnection(plan.builder.work_directory, None).open()
    experiment_id = client.create_experiment(stage.id, str(plan.builder.work_directory.mlflow))
    run_id, record = client.create_run(experiment_id).info.run_id, spec.build_record(store)
    step_count = plan.builder.base.settings.train.steps_per_epoch
    values = dict.fromkeys(["loss", "grad_norm", "lr", "clips_per_second"], 1.0)
    clips = np.random.default_rng(0).normal(size=(stage.epochs, 3, 48000))
    writer, logs = TrainingOutputWriter(store, stage), StageLogWriter(store.files, lambda _: None)
    mlflow_writer = StageOutputWriter(client, store, run_id, is_new=True)
    worker_seconds, started = 0.0, time.perf_counter()
    for epoch, clip in enumerate(clips, start=1):
        steps = range((epoch - 1) * step_count + 1, epoch * step_count + 1)
        logged = (step for step in steps if step % DEFAULT_INTERVAL == 0)
        records = [{"step": step, "time": time.time(), "values": values} for step in logged]
        worker_seconds -= time.perf_counter()
        writer.write_epoch(epoch, EpochOutputs(records, clip))
        worker_seconds += time.perf_counter()
        logs.append_event(StageEvent("epoch", stage, epoch=epoch, metrics=values))
        record["trainings"][0]["history"].append({})
        if syncs_each_epoch or epoch == stage.epochs:
            logs.close()
            mlflow_writer.write_outputs(spec, record)
    return worker_seconds, time.perf_counter() - started - worker_seconds


def time_first_debug_step(study: Path, overrides: list[str], directory: Path) -> float:
    command = [AVSWEEP, "debug", study, *overrides, "preset=tiny", "--dir", directory]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 1/"))
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


def main() -> None:
    with create_scratch_study(STUDY, __doc__) as (study, overrides, directory):
        (directory / "_cache").mkdir(parents=True)
        cold, warm = (time_first_debug_step(study, overrides, directory) for _ in range(2))
        print(
            f"debug, until step 1 of `tiny`: {cold:.1f} s, and with the data indexed {warm:.1f} s"
        )

        plain, added = time_steps(build_plan(study, [*overrides, ALTERNATING], directory))
        print(
            f"A `small` step: {1000 * plain:.0f} ms. Logging it adds {1000 * added:.1f} ms, or "
            f"{added / plain:.2%}; at the default, {added / plain / DEFAULT_INTERVAL:.2%}"
        )
        for preset in ("tiny", "small"):
            changes = ([*overrides, f"preset={preset}", f"seeds=[{seed}]"] for seed in range(9))
            plans = (build_plan(study, change, directory) for change in changes)
            samples = [time_trial_outputs(plan, preset == "small") for plan in plans]
            worker, threads = np.median(samples, axis=0)
            print(f"A `{preset}` trial: {worker:.3f} s in the worker, {threads:.3f} s in threads")


if __name__ == "__main__":
    main()
