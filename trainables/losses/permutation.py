"""The assignment of outputs to speakers, for a model that has no video to determine it."""

import torch
from torch import Tensor

from .snr import compute_si_snr


def match_speakers(estimates: Tensor, references: Tensor) -> Tensor:
    """Return `estimates` with the two speakers in the order that has the higher SI-SNR.

    Args:
        estimates: (..., batch, 2, time). The last entry of the leading axes determines the order.
        references: (batch, 2, time).
    """
    last = estimates.detach().reshape(-1, *references.shape)[-1]
    kept, swapped = (compute_si_snr(e, references).sum(-1) for e in (last, last.flip(1)))
    return torch.where((swapped > kept)[:, None, None], estimates.flip(-2), estimates)
