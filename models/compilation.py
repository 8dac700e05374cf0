"""Compilation, Triton operators and activation checkpointing. They affect memory and speed only."""

import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .torch_compat import compile_dynamic

# On this many activations, compiling saves about as much time as the first compilation takes.
_MIN_ACTIVATIONS_TO_COMPILE = 2**31
# Audio samples. Triton's operators compile once for all models, and are cached on disk.
_MIN_SAMPLES_TO_FUSE = 2**21


class EagerFallbackWarning(UserWarning):
    """A faster execution mode is unavailable or failed its check, so the model runs eagerly."""


class Checkpointable(nn.Module):
    """A module whose blocks use activation checkpointing while `recompute` is set."""

    recompute = False

    def run_block[T](self, block: Callable[..., T], *inputs: Any) -> T:
        if self.recompute and torch.is_grad_enabled():
            return cast(T, checkpoint(block, *inputs, use_reentrant=False))
        return block(*inputs)


class Compilable(nn.Module, ABC):
    """A network with methods that benefit from `torch.compile` on a CPU."""

    @abstractmethod
    def get_activations_per_sample(self) -> float:
        """Return how many values those methods produce per audio sample."""

    @abstractmethod
    def set_compiled(self, compiled: bool) -> None: ...

    @abstractmethod
    def is_compiled(self) -> bool: ...


class Fusible(nn.Module):
    """A module that calls the Triton operators of `models.kernels` while `fused` is set."""

    fused = False


def set_activation_checkpointing(model: nn.Module, recompute: bool) -> None:
    for module in model.modules():
        if isinstance(module, Checkpointable):
            module.recompute = recompute


def uses_activation_checkpointing(model: nn.Module) -> bool:
    return any(
        isinstance(module, Checkpointable) and module.recompute for module in model.modules()
    )


def compile_for_workload(
    model: nn.Module, samples: float, device: torch.device, requested: bool | None = None
) -> None:
    """Switch `model` to Triton's operators on a GPU, or to `torch.compile` on a CPU.

    Compiled code rounds differently, so the choice depends on the workload, never on a timing.

    Args:
        model: The model whose `Fusible` and `Compilable` modules are switched.
        samples: The number of audio samples that it will process.
        device: The device that it will run on.
        requested: Overrides the choice, which otherwise depends on `samples`.
    """
    for module in model.modules():
        if device.type == "cuda" and isinstance(module, Fusible):
            is_worthwhile = samples > _MIN_SAMPLES_TO_FUSE
            module.fused = (is_worthwhile if requested is None else requested) and _has_triton(
                device
            )
        elif device.type == "cpu" and isinstance(module, Compilable):
            is_worthwhile = (
                samples * module.get_activations_per_sample() > _MIN_ACTIVATIONS_TO_COMPILE
            )
            if (is_worthwhile if requested is None else requested) and _has_compiler(device):
                module.set_compiled(True)


def is_compiled(model: nn.Module) -> bool:
    return any(
        (isinstance(module, Fusible) and module.fused)
        or (isinstance(module, Compilable) and module.is_compiled())
        for module in model.modules()
    )


def disable_compilation(model: nn.Module) -> None:
    """Undo `compile_for_workload`."""
    for module in model.modules():
        if isinstance(module, Fusible):
            module.fused = False
        if isinstance(module, Compilable):
            module.set_compiled(False)


def mark_compilable[T](method: Callable[..., T]) -> Callable[..., T]:
    """Wrap `method` so that it runs compiled while its module's `compiled` is set.

    One graph serves every length, and every instance whose weights have the same shapes. The method
    must therefore not read a number that a search may vary, such as a dropout rate.
    """

    @functools.wraps(method)
    def run(self: Any, *inputs: Any) -> T:
        return (compile_dynamic(method) if self.compiled else method)(self, *inputs)

    return run


@functools.cache
def _has_compiler(device: torch.device) -> bool:
    def compile_example() -> None:
        torch.compile(lambda ones: ones + 1, fullgraph=True)(torch.ones(2, device=device))

    return _try_compiler("torch.compile", compile_example)


@functools.cache
def _has_triton(device: torch.device) -> bool:
    def compile_example() -> None:
        from .kernels.affine import apply_affine

        apply_affine(torch.ones(1, 1, 16, device=device), torch.ones(1, 2, 16, device=device))

    return _try_compiler("Triton", compile_example)


def _try_compiler(name: str, compile_example: Callable[[], None]) -> bool:
    try:
        compile_example()
    except Exception as error:  # no C compiler, no Python headers, a GPU too old for Triton, ...
        cause = str(error).strip().partition("\n")[0]
        message = f"{name} does not work, so models run slower: {cause}"
        warnings.warn(message, EagerFallbackWarning, stacklevel=1)
        return False
    return True
