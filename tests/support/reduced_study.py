"""Runs avsweep's commands in this process, on studies that are reduced to a few steps."""

import signal
from pathlib import Path

from local_stages import compute_listed_stages, create_runner
from model_files import WHISPER

from avsweep.orchestrator.cli import app
from avsweep.orchestrator.constants import DEFAULT_WORK_DIRECTORY
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.planning.study_plan import StudyPlan
from avsweep.orchestrator.stages.builder import StageBuilder
from avsweep.orchestrator.stages.registry import load_recipe
from avsweep.orchestrator.stages.study_loader import open_study
from avsweep.orchestrator.storage.work_directory import WorkDirectory

STUDY_COMMANDS = ("plan", "debug", "run", "export-mixtures")
SMALL_DATA = "data.segment_seconds=0.4", "data.validation_mixtures=1", "data.test_mixtures=1"
SHORT_TRAINING = "epochs=1", "steps_per_epoch=2", "batch_size=2"


def list_reducing_overrides(name, overrides):
    """Return the overrides that reduce the size of a study and keep its structure."""
    study = open_study(name, overrides)
    reductions = ["seeds=1", *SMALL_DATA]
    has_fixed_size = bool({"start.weights", "model.arguments.vpre_channels"} & {*study.settings})
    if "tiny" in load_recipe(study.recipe).presets and not has_fixed_size:
        reductions.append("preset=tiny")
    if study.settings.get("train.epochs") != 0:
        sections = ("coarse.train", "refine.train") if study.recipe == "cfavss" else ("train",)
        reductions += [f"{section}.{value}" for section in sections for value in SHORT_TRAINING]
    if "cer" in study.settings.get("evaluate.metrics", ()):
        reductions.append(f"evaluate.recogniser={WHISPER}")
    if "start.weights" in study.settings:
        reductions += ["model.n1=1", "model.n2=1"]  # the iterations share their weights
    if study.recipe == "cfavss":
        # AV-HuBERT has 100 million weights, and its own tests.
        reductions += ["lips.weights=null", "evaluate.optional_metrics=[]"]
    if study.search:
        reductions += ["search.trials=2", "search.overrides={}", "search.post_hoc_points=2"]
    return reductions


def compute_stages(plan):
    """Compute the trials and stages of `plan` without Ray, whose start takes half a minute."""
    builder = plan.builder
    runner = create_runner(plan)
    for search in plan.searches:
        search.save_carried_trials()
        while trial := search.start_next_trial():
            evaluation = search.get_evaluation_stage(trial)
            for stage in (*evaluation.upstream, evaluation):
                if not builder.store.is_done(stage):
                    runner.run(StageRequest(stage))
            search.finalize_trial(trial)
            search.save_trial(trial)
    plan.refresh()
    compute_listed_stages(plan, runner)


def compute_study(name, overrides):
    work_directory = WorkDirectory(Path(DEFAULT_WORK_DIRECTORY))
    compute_stages(StudyPlan(StageBuilder(open_study(name, overrides), work_directory, None)))


def run_command(arguments, is_reduced=True):
    """Run `avsweep ARGUMENTS`, and assert that it succeeds."""
    command, *rest = arguments
    if command in STUDY_COMMANDS:
        overrides = [argument for argument in rest if "=" in argument]
        reductions = list_reducing_overrides(rest[0], overrides) if is_reduced else []
        arguments = [*arguments, *reductions]
        if command == "run":
            compute_study(rest[0], [*overrides, *reductions])
    elif command == "score" and "cer" in arguments[-1].split(","):
        arguments = [*arguments, f"--recogniser={WHISPER}"]
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        assert not app(arguments, standalone_mode=False), arguments
    finally:
        signal.signal(signal.SIGTERM, sigterm_handler)
