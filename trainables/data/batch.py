"""The batch type that tasks receive."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """Mixtures of equal length, each with two visible speakers. One example has no batch axis.

    `mixture` is the sum of `reverberant`, any talkers who are not visible, and `noise`.
    """

    mixture: Tensor  # (batch, time)
    lips: Tensor  # (batch, 2, frame, 88, 88), gray uint8; or features, (batch, 2, frame, feature)
    reverberant: Tensor  # (batch, 2, time), each speaker with the room's reverberation
    dry: Tensor  # (batch, 2, time), aligned with the direct path in delay and gain
    noise: Tensor  # (batch, time)

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


def collate_examples(examples: Sequence[Batch]) -> Batch:
    return Batch(*(torch.stack(tensors) for tensors in zip(*examples, strict=True)))
