"""Counts a model's parameters and its MACs per second of audio.

As in the papers' tables, a frozen lip front end is counted separately.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import flop_registry

from ...models.constants import FRAME_RATE, LIP_PIXELS, SAMPLE_RATE
from ...models.lips.front_end import PrecomputedFeatures
from ...models.lips.frozen import FrozenFrontEnd, list_frozen_front_ends
from ...models.torch_compat import EagerDispatchMode


def count_parameters(model: nn.Module) -> int:
    frozen = {p for front_end in list_frozen_front_ends(model) for p in front_end.parameters()}
    return sum(parameter.numel() for parameter in set(model.parameters()) - frozen)


def count_front_end(model: nn.Module, speakers: int) -> tuple[int, int]:
    """Return the frozen front end's parameters and MACs per second. This zero-fills it."""
    front_ends = list_frozen_front_ends(model)
    if not front_ends:
        return 0, 0
    for front_end in front_ends:
        front_end.fill_with_zeros()
    lips = create_lips(model, speakers, 1, with_front_end=True)[0]
    return (
        sum(weight.numel() for front_end in front_ends for weight in front_end.parameters()),
        sum(_count_macs(front_end, lips) for front_end in front_ends),
    )


def count_macs_per_second(model: nn.Module, speakers: int) -> int:
    """Return the MACs of the matrix products and convolutions in one pass over one second."""
    return _count_macs(model, torch.randn(1, SAMPLE_RATE), create_lips(model, speakers, 1))


@torch.no_grad()
def _count_macs(model: nn.Module, *inputs: Tensor) -> int:
    # Torch has no formulas for the fused CPU kernels of LSTMs and attention.
    with _disable_fused_attention(), sdpa_kernel(SDPBackend.MATH), _FlopCounter() as counter:
        model.eval()(*inputs)
    return counter.flops // 2


class _FlopCounter(EagerDispatchMode):
    """Counts FLOPs without decomposing norms and resampling, which makes `FlopCounterMode` slow."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # only then are composite operators dispatched here
            with self:
                if (output := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        output = func(*args, **kwargs)
        if formula := _FORMULAS.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=output)
        return output


@contextmanager
def _disable_fused_attention() -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def create_lips(
    model: nn.Module, speakers: int, seconds: int, with_front_end: bool = False
) -> Tensor:
    """Return random input: features that bypass a frozen front end, unless `with_front_end`."""
    shape = 1, speakers, seconds * FRAME_RATE
    for module in model.modules():
        is_bypassed = isinstance(module, FrozenFrontEnd) and not with_front_end
        if is_bypassed or isinstance(module, PrecomputedFeatures):
            return torch.randn(*shape, cast(int, module.features))
    return torch.randint(256, (*shape, LIP_PIXELS, LIP_PIXELS), dtype=torch.uint8)


def _count_recurrent_flops(
    inputs: Tensor, input_weights: Tensor, state_weights: Tensor, *_: Any, **__: Any
) -> int:
    steps = inputs.shape[:-1].numel()
    return 2 * steps * (input_weights.numel() + state_weights.numel())


_FORMULAS = flop_registry | {torch.ops.aten.mkldnn_rnn_layer: _count_recurrent_flops}
