"""`log_scalar`, and the recording of its calls. This module does not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

type Scalars = list[tuple[str, "Tensor | float"]]

RESERVED_NAMES = ("loss", "grad_norm", "lr", "clips_per_second", "gpu_memory_gb", "gpu_utilization")

_recorders: list[Scalars] = []  # a stack


def log_scalar(name: str, value: "Tensor | float") -> None:
    """Log `value` as the MLflow metric `step/NAME`, every `train.log_every_steps`.

    Call it from a model's or a loss's forward pass. It does not wait for the GPU, and does nothing
    outside a training step.

    Args:
        name: The metric's name. Several values in one step are averaged.
        value: A number, or a tensor with one element.
    """
    if not (isinstance(name, str) and name) or name in RESERVED_NAMES:
        raise ValueError(
            f"log_scalar: expected a name other than {', '.join(RESERVED_NAMES)}, got {name!r}"
        )
    if isinstance(value, float | int | Real):
        if _recorders:
            _recorders[-1].append((name, float(value)))
    elif not hasattr(value, "numel") or value.numel() != 1:
        actual = f"the shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ValueError(f"log_scalar: {name} must be one number, got {actual}")
    elif _recorders:
        _recorders[-1].append((name, value.detach().clone()))


@contextmanager
def record_scalars() -> Iterator[Scalars]:
    """Yield a list that receives the calls of `log_scalar` in the block."""
    _recorders.append(scalars := [])
    try:
        yield scalars
    finally:
        _recorders.pop()
