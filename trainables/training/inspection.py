"""Watches each step of a trainer for non-finite values and missing gradients."""

from typing import Any

from ..data.batch import Batch
from ..task import Outcome, Task
from .fault_tracing import (
    RecordedPass,
    find_non_finite_gradient,
    find_non_finite_operation,
    list_detaching_operations,
)
from .trainer import Trainer

_MAX_LISTED_NAMES = 10


class ModelFaultError(Exception):
    """The model cannot learn. The message names the cause, with its source line."""


class StepInspector:
    """Hooks into `trainer`, whose steps then raise ModelFaultError before any weight is damaged."""

    def __init__(self, trainer: Trainer) -> None:
        self._task, self._scales_loss = trainer.task, trainer.train_step.scaler.is_enabled()
        self._passes: list[RecordedPass] = []  # since the last optimizer step
        self._last_training_pass: RecordedPass | None = None
        self._without_gradient = {
            name: weight for name, weight in self._task.named_parameters() if weight.requires_grad
        }
        self._task.register_forward_pre_hook(self._record_pass)
        self._task.register_forward_hook(self._check_loss)
        trainer.train_step.optimizer.register_step_pre_hook(self._check_gradients)

    def describe_missing_gradients(self) -> str | None:
        """Return which trainable weights had no gradient, or only zeros, in every step."""
        if not (self._without_gradient and self._last_training_pass):
            return None
        names = [name.removeprefix("model.") for name in self._without_gradient]
        more = f" and {len(names) - _MAX_LISTED_NAMES} more" * (len(names) > _MAX_LISTED_NAMES)
        return (
            f"These weights got no gradient: {', '.join(names[:_MAX_LISTED_NAMES])}{more}."
            f"{_describe_detaching(self._last_training_pass)}"
        )

    def _record_pass(self, task: Task[Any], inputs: tuple[Batch]) -> None:
        self._passes.append(RecordedPass.record(task, *inputs))
        if task.training:
            self._last_training_pass = self._passes[-1]

    def _check_loss(self, task: Task[Any], inputs: object, outcome: Outcome) -> None:
        if not outcome.loss.isfinite().all():
            origin = find_non_finite_operation(self._passes[-1])
            split = "training" if task.training else "validation"
            raise ModelFaultError(
                f"The {split} loss is {outcome.loss.item()}. "
                f"{origin or 'A second pass was finite.'}"
            )
        if task.training and not outcome.loss.requires_grad:
            raise ModelFaultError(
                f"The loss has no gradient.{_describe_detaching(self._passes[-1])}"
            )

    def _check_gradients(self, *_: object) -> None:
        passes, self._passes = self._passes, []
        gradients = [weight.grad for weight in self._task.parameters() if weight.grad is not None]
        # With loss scaling, an overflow is expected, and only skips the step.
        if not self._scales_loss and not all(g.isfinite().all() for g in gradients):
            origin = next(filter(None, map(find_non_finite_gradient, passes)), "")
            raise ModelFaultError(f"The loss is finite, but its gradient is not. {origin}".rstrip())
        self._without_gradient = {
            name: weight
            for name, weight in self._without_gradient.items()
            if weight.grad is None or not weight.grad.any()
        }


def _describe_detaching(recorded: RecordedPass) -> str:
    lines = list_detaching_operations(recorded)
    return "\n".join([" The gradient stops at:", *lines]) if lines else ""
