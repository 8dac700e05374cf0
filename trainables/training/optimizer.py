"""Builds the optimizer that the `train` section names."""

import copy
import inspect
import pkgutil
from typing import Any

import torch

from ..settings import TrainSettings

_BUILT_IN_OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def build_optimizer(groups: list[dict[str, Any]], settings: TrainSettings) -> torch.optim.Optimizer:
    """Return the optimizer of the parameter `groups`."""
    arguments = copy.deepcopy(settings.optimizer_args)
    if factory := _BUILT_IN_OPTIMIZERS.get(settings.optimizer):
        arguments = {"fused": True} | arguments
        return factory(groups, lr=settings.lr, weight_decay=settings.weight_decay, **arguments)
    plugin = pkgutil.resolve_name(settings.optimizer)
    decay = {"weight_decay": settings.weight_decay}
    # A decay of 0 must replace an optimizer's default, but not every optimizer has the parameter.
    if not (settings.weight_decay or "weight_decay" in inspect.signature(plugin).parameters):
        decay = {}
    return plugin(groups, lr=settings.lr, **decay, **arguments)
