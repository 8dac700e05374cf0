"""The `debug` command: a few steps and a validation in this process."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...search_spaces.ablations import BASELINE
from ...search_spaces.errors import BadInput, prefix_errors
from ...search_spaces.formatting import format_count, format_metrics
from ...search_spaces.study import Study
from ...search_spaces.validation import format_unknown_name
from ...trainables.common.distributed import DistributedContext
from ...trainables.common.logs import logger
from ...trainables.data.batch import Batch
from ...trainables.profiling.throughput import SAMPLE_MIXTURE_COUNTS
from ...trainables.recipe import Training
from ...trainables.training.inspection import StepInspector
from ...trainables.training.trainer import Trainer
from ..planning.arms import list_arm_specs, name_arms
from ..stages.builder import StageBuilder
from ..stages.config import Configuration
from ..storage.download_cache import get_node_cache_directory
from ..storage.run_records import select_validation_scores
from ..storage.work_directory import WorkDirectory

_MAX_PRINTED_STEPS = 20
_PROFILE_ROW_COUNT = 20


@dataclass(frozen=True)
class DebugOptions:
    arm: str | None
    step_count: int
    overfit: bool
    trace: Path | None  # the profiler's output; None does not profile


def debug_study(study: Study, work_directory: WorkDirectory, options: DebugOptions) -> None:
    """Run each training of the arm briefly. An error of the model propagates unchanged."""
    if not work_directory.cache.exists():  # so that no work directory is created
        work_directory.cache = get_node_cache_directory() / "work"
    builder = StageBuilder(study.model_copy(update={"storage": None}), work_directory, None)
    config = builder.resolve_start(_select_arm(builder, options.arm or BASELINE))
    config.recipe.check_settings(config.settings)
    index, data = builder.get_index(config), config.data.model_copy(update=SAMPLE_MIXTURE_COUNTS)
    on_gpu = study.resources.gpus_per_worker != 0 and torch.cuda.is_available()
    dist_context = DistributedContext(torch.device("cuda:0" if on_gpu else "cpu"))
    upstream: nn.Module | None = None
    for training in config.trainings:
        training.task.check(training.settings, index)
        print(f"{options.arm or BASELINE}: {training.kind} on {dist_context.device}", flush=True)
        shortened = _shorten_training(training, options)
        trainer = Trainer(
            shortened, upstream, index, data, study.seeds[0], dist_context, config.evaluate
        )
        trace = options.trace
        if trace and len(config.trainings) > 1:
            trace = trace.with_stem(f"{trace.stem}-{training.kind}")
        _run_trainer(trainer, options.overfit, trace)
        upstream = trainer.task.model.eval().requires_grad_(False)


def _select_arm(builder: StageBuilder, name: str) -> Configuration:
    """Return the settings of the arm `name`, without any search's result."""
    if name in (BASELINE, builder.study.label):
        return builder.base
    arms = {}
    for table, ablation in builder.study.ablations.items():
        with prefix_errors(f"ablations.{table}"):
            specs = list_arm_specs(builder, ablation)
        named = [*((s.run_name, s) for s in specs), *name_arms(specs, ablation, builder.base, [])]
        arms |= {f"{table}/{arm_name}": (arm_name, spec) for arm_name, spec in named}
    matches = {full: spec for full, (short, spec) in arms.items() if name in (full, short)}
    if not matches:
        raise BadInput(format_unknown_name("arm", name, [BASELINE, *(s for s, _ in arms.values())]))
    first, *others = (spec.base.apply_overrides(spec.overrides) for spec in matches.values())
    if any(other.values != first.values for other in others):
        raise BadInput(f"{name!r} is in several tables; use one of {', '.join(map(repr, matches))}")
    return first


def _shorten_training(training: Training, options: DebugOptions) -> Training:
    train = training.settings.train
    changes: dict[str, Any] = {"log_every_steps": 1, "epochs": min(1, train.epochs)}
    changes["steps_per_epoch"] = options.step_count
    if train.compile is None and not options.trace:  # compiled steps skip `print` and breakpoints
        changes["compile"] = False
    if options.overfit:
        changes |= {"schedule": "constant", "warmup_steps": 0}
    settings = training.settings.model_copy(update={"train": train.model_copy(update=changes)})
    return training._replace(settings=settings)


def _run_trainer(trainer: Trainer, overfit: bool, trace: Path | None) -> None:
    step_count = trainer.steps_per_epoch
    if overfit:
        trainer.mixtures = _RepeatedBatch(trainer.mixtures, trainer.settings.batch_size)  # pyright: ignore[reportAttributeAccessIssue]
    inspector = None if trace else StepInspector(trainer)  # its checks would distort a profile
    interval = -(-step_count // _MAX_PRINTED_STEPS)

    def print_step(_: float) -> None:
        step, values = trainer.step_records[-1]["step"], trainer.step_records[-1]["values"]
        if step in (1, step_count) or step % interval == 0:
            print(f"step {step}/{step_count}: {format_metrics(values)}", flush=True)
        advance_profiler()

    profiler = _profile_steps(trainer, trace) if trace else nullcontext(lambda: None)
    with profiler as advance_profiler:
        trainer.run_epoch(print_step)
    scores = select_validation_scores(trainer.history[-1])
    print(
        f"validation on {format_count(len(trainer.validation), 'mixture')}: "
        f"{format_metrics(scores)}"
    )
    if inspector and (missing := inspector.describe_missing_gradients()):
        logger.warning(missing)


class _RepeatedBatch:
    """A dataset that repeats the first `batch_size` examples of `mixtures`."""

    def __init__(self, mixtures: Any, batch_size: int) -> None:
        self._get_example, self._batch_size = functools.cache(mixtures.__getitem__), batch_size

    def __getitem__(self, index: int) -> Batch:
        return self._get_example(index % self._batch_size)


@contextmanager
def _profile_steps(trainer: Trainer, trace: Path) -> Iterator[Callable[[], None]]:
    """Profile the steps after the first, which sizes memory and compiles. Yield the step hook."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it reports a missing GPU as an error
    schedule = torch.profiler.schedule(
        wait=0, warmup=1, active=trainer.steps_per_epoch - 1, repeat=1
    )
    with torch.profiler.profile(schedule=schedule, record_shapes=True, acc_events=True) as profiler:
        yield profiler.step
    device = "cpu" if trainer.dist_context.device.type == "cpu" else "device"
    averages = profiler.key_averages()
    print(averages.table(f"self_{device}_time_total", _PROFILE_ROW_COUNT, max_name_column_width=40))
    profiler.export_chrome_trace(str(trace))
    print(f"Trace, for Perfetto or chrome://tracing: {trace}")
