"""Runs a training's plug-ins once on small inputs, so that planning rejects a faulty one."""

import io
from collections.abc import Sequence

import torch

from ...models.constants import FRAME_RATE, LIP_PIXELS, SAMPLE_RATE
from ...models.lips.front_end import LipSettings, build_front_end
from ...models.plugins import is_import_path
from ..common.user_code import report_user_errors, silence_user_code
from ..losses.weighted import LossSettings, WeightedLoss
from ..recipe import Training, build_task, build_upstream
from ..settings import TrainSettings
from .lr_scheduler import compute_lr_factor
from .optimizer import build_optimizer

_CLIP_COUNT = 3


def check_plugins(trainings: Sequence[Training], total_steps: int) -> None:
    """Raise BadInput if a plug-in of the last of `trainings` fails, or its arguments do."""
    settings = trainings[-1].settings
    with torch.random.fork_rng(devices=[]), silence_user_code():
        for key, section in settings:
            if isinstance(section, LipSettings) and is_import_path(section.front_end):
                with report_user_errors(f"{key}.front_end: {section.front_end} does not run"):
                    _check_front_end(section)
            elif isinstance(section, LossSettings) and _has_custom_terms(section):
                with report_user_errors(f"{key}: {', '.join(section.weights)} does not run"):
                    _check_loss(section)
        train = settings.train
        if is_import_path(train.schedule):
            with report_user_errors(f"train.schedule: {train.schedule} does not run"):
                _check_schedule(train, max(1, total_steps))
        if is_import_path(train.optimizer) or train.optimizer_args:
            with report_user_errors(f"train.optimizer: {train.optimizer} does not run"):
                _check_optimizer(trainings)


def _has_custom_terms(settings: LossSettings) -> bool:
    return bool(settings.args) or any(map(is_import_path, settings.weights))


def _check_front_end(settings: LipSettings) -> None:
    lips = torch.randint(256, (_CLIP_COUNT, FRAME_RATE, LIP_PIXELS, LIP_PIXELS), dtype=torch.uint8)
    with torch.no_grad():
        build_front_end(settings).eval()(lips)


def _check_loss(settings: LossSettings) -> None:
    estimate, reference = 0.1 * torch.randn(2, _CLIP_COUNT, SAMPLE_RATE)
    WeightedLoss(settings)(estimate.requires_grad_(), reference).backward()


def _check_schedule(settings: TrainSettings, total_steps: int) -> None:
    for step in (0, total_steps // 2, total_steps - 1):
        compute_lr_factor(settings, step, total_steps, [])


def _check_optimizer(trainings: Sequence[Training]) -> None:
    """Take a step, and restore the optimizer's state as a worker does from a checkpoint."""
    training = trainings[-1]
    task = build_task(training, build_upstream(trainings))
    optimizer = build_optimizer(task.parameter_groups(), training.settings.train)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    torch.save(optimizer.state_dict(), content := io.BytesIO())
    optimizer.load_state_dict(torch.load(io.BytesIO(content.getvalue()), weights_only=True))
