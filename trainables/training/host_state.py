"""Detects Python state that a forward pass changes, which a CUDA graph would not change again."""

import functools
import itertools
import random
import sys
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models.torch_compat import get_version_counter

_SCALAR_TYPES = bool, int, float, complex, str, bytes, np.number, type(None)
_AVSWEEP_PACKAGE = __name__.partition(".")[0]


class HostState:
    """A snapshot of the host's random generators and of the values that a model can reach.

    It follows attributes, containers, closures and the globals of users' modules. Objects of
    installed libraries count by identity.
    """

    def __init__(self, model: nn.Module) -> None:
        self._visited: dict[int, object] = {}  # a reference keeps an object's id from being reused
        self._values: dict[str, object] = {
            "Python's random generator": random.getstate(),
            "NumPy's random generator": repr(np.random.get_state()),
            "torch's CPU random generator": torch.get_rng_state().numpy().tobytes(),
        }
        pending: deque[tuple[str, Any]] = deque([(type(model).__name__, model)])
        while pending:  # breadth first, so that each value is named by its shortest path
            name, value = pending.popleft()
            self._values[name] = _summarize_value(value)
            if not isinstance(value, _SCALAR_TYPES) and id(value) not in self._visited:
                self._visited[id(value)] = value
                pending += ((f"{name}.{key}", child) for key, child in _list_children(value))

    def find_change(self, later: "HostState") -> str | None:
        """Return the name of a value that differs in `later`, or None."""
        names = self._values | later._values
        return next((n for n in names if self._values.get(n) != later._values.get(n)), None)


def _summarize_value(value: Any) -> object:
    if isinstance(value, (*_SCALAR_TYPES, itertools.count)):
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), get_version_counter(value) if value.is_cpu else None
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    return len(value) if isinstance(value, dict | list | tuple | set | deque) else id(value)


def _list_children(value: Any) -> list[tuple[object, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if isinstance(value, types.FunctionType):
        if not _is_user_module(value.__module__):
            return []
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [("globals", sys.modules[value.__module__]), *cells]
    if isinstance(value, types.CellType):
        return [("value", value.cell_contents)] if value != types.CellType() else []
    if isinstance(value, types.ModuleType | type):
        owner = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
        members = vars(value).items() if _is_user_module(owner) else []
        return [item for item in members if not item[0].startswith("__")]
    if isinstance(value, nn.Module):
        # Recurrent layers refresh their private lists of weights, which no result depends on.
        attributes = [
            item for item in vars(value).items() if not item[0].startswith("_flat_weight")
        ]
        direct = [*value.named_children(), *value.named_buffers(recurse=False)]
        return [*direct, *attributes, *((base.__name__, base) for base in type(value).__mro__)]
    if isinstance(value, types.SimpleNamespace) or _is_user_module(type(value).__module__):
        return list(getattr(value, "__dict__", {}).items())
    return []


@functools.cache
def _is_user_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    path = getattr(sys.modules.get(name or ""), "__file__", None)
    if path is None or package == _AVSWEEP_PACKAGE or package in sys.stdlib_module_names:
        return False
    return "site-packages" not in path and "dist-packages" not in path
