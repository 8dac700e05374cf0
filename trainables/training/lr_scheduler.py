"""Learning-rate schedules and early stopping. They depend only on the history, so have no state."""

import math
import numbers
import pkgutil
from collections.abc import Sequence

from ...models.plugins import is_import_path
from ..settings import TrainSettings


def find_best_epoch(monitor_values: Sequence[float]) -> int:
    """Return the 1-based epoch with the lowest of `monitor_values`."""
    return 1 + min(range(len(monitor_values)), key=monitor_values.__getitem__)


def should_stop(settings: TrainSettings, monitor_values: Sequence[float]) -> bool:
    if len(monitor_values) >= max(1, settings.epochs):
        return True
    if not monitor_values or settings.stop_patience is None:
        return False
    return len(monitor_values) - find_best_epoch(monitor_values) >= settings.stop_patience


def compute_lr_factor(
    settings: TrainSettings, step: int, total_steps: int, monitor_values: Sequence[float]
) -> float:
    factor = min(1.0, (step + 1) / (settings.warmup_steps + 1))
    if settings.schedule == "cosine":
        factor *= (1 + math.cos(math.pi * step / total_steps)) / 2
    elif settings.schedule == "plateau":
        factor *= settings.plateau_factor ** _count_plateaus(
            monitor_values, settings.plateau_patience
        )
    elif is_import_path(settings.schedule):
        factor *= _call_schedule_plugin(settings, step, total_steps)
    return factor


def _call_schedule_plugin(settings: TrainSettings, step: int, total_steps: int) -> float:
    factor = pkgutil.resolve_name(settings.schedule)(step, total_steps, **settings.schedule_args)
    if not (isinstance(factor, numbers.Real) and 0 <= float(factor) < math.inf):
        raise ValueError(
            f"{settings.schedule} must return a finite number of at least 0, got {factor!r:.200} "
            f"for step {step} of {total_steps}"
        )
    return float(factor)


def _count_plateaus(monitor_values: Sequence[float], patience: int) -> int:
    best, stale_epochs, plateaus = math.inf, 0, 0
    for value in monitor_values:
        best, stale_epochs = (value, 0) if value < best else (best, stale_epochs + 1)
        if stale_epochs == patience:
            stale_epochs, plateaus = 0, plateaus + 1
    return plateaus
