"""Compares a compiled task's gradients with eager ones, before a training relies on them."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...models.compilation import (
    compile_for_workload,
    disable_compilation,
    set_activation_checkpointing,
    uses_activation_checkpointing,
)
from ..data.batch import Batch
from .activation_memory import preserve_rng_and_buffers
from .precision import Autocast

if TYPE_CHECKING:
    from ..task import Task

TOLERANCE = 0.03  # of the gradient's norm; TF32 and summation order cause less
_ROUNDING_FACTOR = 3  # times the error of eager code in the same reduced precision

_mismatches: dict[Hashable, str | None] = {}


def find_compiled_mismatch(task: "Task[Any]", batch: Batch, autocast: Autocast) -> str | None:
    """Describe how the compiled gradients on `batch` differ from eager fp32 ones, or return None.

    A process checks each combination of task class, weight shapes and precision once.
    """
    shapes = tuple(weight.shape for weight in task.parameters())
    key = type(task), shapes, task.settings.train.precision, batch.mixture.device
    if key not in _mismatches:
        _mismatches[key] = _compare_with_eager(task, batch, autocast)
    return _mismatches[key]


def compute_gradients(
    task: nn.Module, batch: Batch, autocast: Any, weights: Sequence[Tensor]
) -> list[Tensor]:
    """Return the gradients of `weights`, and leave random generators and buffers unchanged."""
    with preserve_rng_and_buffers(task, batch.mixture.device):
        with autocast():
            loss = task(batch).loss
        return list(torch.autograd.grad(loss, weights, materialize_grads=True))


def compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the norm of the difference over that of `expected`: 0 if that is not finite."""
    reference = torch.cat([gradient.flatten() for gradient in expected])
    difference = torch.cat([gradient.flatten() for gradient in actual]) - reference
    if not reference.isfinite().all():  # the training has diverged, which the trainer reports
        return 0.0
    return (difference.norm() / reference.norm().clamp(min=1e-30)).nan_to_num(1e30).item()


def _compare_with_eager(task: "Task[Any]", batch: Batch, autocast: Autocast) -> str | None:
    groups = [group["params"] for group in task.parameter_groups()]

    def compute_by_group(context: Any) -> list[list[Tensor]]:
        gradients = iter(compute_gradients(task, batch, context, [w for g in groups for w in g]))
        return [[next(gradients) for _ in group] for group in groups]

    # Dropout masks depend on their input's layout and type, which compilation may change.
    dropouts = [m for m in task.modules() if isinstance(m, nn.Dropout) and m.training]
    was_checkpointing = uses_activation_checkpointing(task)
    try:
        for dropout in dropouts:
            dropout.eval()
        compiled = compute_by_group(autocast)
        disable_compilation(task)
        # Eager code keeps several times as many activations.
        set_activation_checkpointing(task, True)
        exact = compute_by_group(nullcontext)
        rounded = exact if task.settings.train.precision == "fp32" else compute_by_group(autocast)
    finally:
        compile_for_workload(task, 0, batch.mixture.device, requested=True)
        set_activation_checkpointing(task, was_checkpointing)
        for dropout in dropouts:
            dropout.train()
    for actual, expected, eager in zip(compiled, exact, rounded, strict=True):
        error = compute_relative_error(actual, expected)
        limit = TOLERANCE + _ROUNDING_FACTOR * compute_relative_error(eager, expected)
        if error > limit:
            return f"its gradients differ from eager ones by {error:.1%}; the limit is {limit:.1%}"
    return None
