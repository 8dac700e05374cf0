"""Mixed precision for a task's forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ...models.torch_compat import has_onednn_bf16, map_tensors

Autocast = Callable[[], torch.autocast]

_AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def configure_autocast(model: nn.Module, precision: str, device: torch.device) -> Autocast:
    """Return a factory of autocast contexts for `precision`, and prepare `model` for them.

    Under bf16, torch's recurrent layers are kept in fp32 where they have no bf16 form. On a GPU,
    autocast would run them in fp16, without loss scaling. On a CPU without AVX-512 they would fail.
    """
    dtype = _AUTOCAST_TYPES[precision]
    if dtype == torch.bfloat16 and not _has_bf16_recurrence(device):
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module.forward = partial(_run_in_fp32, module.forward, device.type)
    return partial(torch.autocast, device.type, dtype, dtype is not None)


def _has_bf16_recurrence(device: torch.device) -> bool:
    return device.type == "cpu" and has_onednn_bf16()


def _run_in_fp32(forward: Callable[..., Any], device_type: str, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(
        lambda value: value.float() if value.is_floating_point() else value, (args, kwargs)
    )
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)
