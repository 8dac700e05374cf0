"""Compares the outputs of the Triton operators with eager ones, before a score relies on them."""

import warnings
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...models.compilation import (
    EagerFallbackWarning,
    Fusible,
    compile_for_workload,
    disable_compilation,
)
from ...models.constants import SAMPLE_RATE
from ...models.torch_compat import list_tensors
from ..data.simulation.scene import VISIBLE_SPEAKERS
from ..profiling.model_cost import create_lips
from ..training.gradient_check import TOLERANCE, compute_relative_error

_mismatches: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()


def compile_for_inference(
    model: nn.Module, samples: float, device: torch.device, requested: bool | None = None
) -> None:
    """Call `compile_for`, and undo it with a warning if the Triton operators fail their check."""
    compile_for_workload(model, samples, device, requested)
    if not (fused := [m for m in model.modules() if isinstance(m, Fusible) and m.fused]):
        return
    if model not in _mismatches:
        _mismatches[model] = _compare_with_eager(model, fused, device)
        if mismatch := _mismatches[model]:
            message = f"inference runs slower, because the model is not compiled: {mismatch}"
            warnings.warn(message, EagerFallbackWarning, stacklevel=1)
    if _mismatches[model]:
        disable_compilation(model)


@torch.no_grad()
def _compare_with_eager(model: nn.Module, fused: list[Fusible], device: torch.device) -> str | None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs = 0.1 * torch.randn(1, SAMPLE_RATE), create_lips(model, VISIBLE_SPEAKERS, 1)

    def compute_outputs(is_fused: bool) -> list[Tensor]:
        for module in fused:
            module.fused = is_fused
        outputs = model.eval()(*(tensor.to(device) for tensor in inputs))
        return list_tensors(outputs)

    expected = compute_outputs(is_fused=False)
    try:
        error = compute_relative_error(compute_outputs(is_fused=True), expected)
    except Exception as failure:  # Triton has no common class for its errors
        return f"{type(failure).__name__}: {str(failure).strip().partition('\n')[0]}"
    if error > TOLERANCE:
        return f"its outputs differ from eager ones by {error:.1%}; the limit is {TOLERANCE:.1%}"
    return None
