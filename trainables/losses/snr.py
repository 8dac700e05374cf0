"""Signal-to-noise ratios in dB, (..., time) to (...), in fp32 whatever the inputs' precision.

`max_db` is a soft cap: the ratio approaches it and never passes it, so that examples which are
already solved stop drawing gradient.
"""

import torch
from torch import Tensor

EPSILON = 1e-8


def compute_snr(estimate: Tensor, target: Tensor, max_db: float | None = None) -> Tensor:
    """Return the energy of `target` over that of the error. A wrong gain counts as error."""
    estimate, target = estimate.float(), target.float()
    signal, error = _compute_energy(target), _compute_energy(estimate - target) + EPSILON
    if max_db is not None:
        error = error + 10 ** (-max_db / 10) * signal
    # A floor on the signal instead would give a silent estimate an SI-SDR of 0 dB.
    return 10 * torch.log10(signal / error + EPSILON)


def compute_si_sdr(estimate: Tensor, target: Tensor, max_db: float | None = None) -> Tensor:
    """Return the SNR against `target`, scaled to best fit `estimate`."""
    estimate, target = estimate.float(), target.float()
    gain = (estimate * target).sum(-1) / (_compute_energy(target) + EPSILON)
    return compute_snr(estimate, gain[..., None] * target, max_db)


def compute_si_snr(estimate: Tensor, target: Tensor, max_db: float | None = None) -> Tensor:
    """Return the SI-SDR after removing each signal's mean."""
    return compute_si_sdr(_remove_mean(estimate.float()), _remove_mean(target.float()), max_db)


def _compute_energy(signal: Tensor) -> Tensor:
    return signal.square().sum(-1)


def _remove_mean(signal: Tensor) -> Tensor:
    return signal - signal.mean(-1, keepdim=True)
