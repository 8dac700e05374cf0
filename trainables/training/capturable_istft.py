"""An inverse STFT that a CUDA graph can capture.

`torch.istft` reads a value back from the GPU to check its window, and most spectral separators
call it. The eager step that precedes a capture has made that check.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional as F

_torch_istft = torch.istft


@contextmanager
def use_capturable_istft() -> Iterator[None]:
    """Replace `torch.istft` with `compute_istft`."""
    torch.istft = compute_istft
    try:
        yield
    finally:
        torch.istft = _torch_istft


def compute_istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Compute `torch.istft`, with the same parameters, without checking the window's overlap."""
    hop_length, win_length = hop_length or n_fft // 4, win_length or n_fft
    spectra, norm = input.mT, "ortho" if normalized else "backward"
    if return_complex:
        frames = torch.fft.ifft(spectra, norm=norm)
    else:
        frames = torch.fft.irfft(spectra[..., : n_fft // 2 + 1], n_fft, norm=norm)
    window = frames.real.new_ones(win_length) if window is None else window
    margin = (n_fft - win_length) // 2
    window = F.pad(window, (margin, n_fft - win_length - margin))
    total_length = n_fft + hop_length * (frames.shape[-2] - 1)
    start = n_fft // 2 if center else 0
    end = total_length - start if length is None else start + length

    def overlap_add(windows: Tensor) -> Tensor:
        shape = [*windows.shape[:-2], total_length]
        signal = torch.ops.aten.unfold_backward(windows, shape, len(shape) - 1, n_fft, hop_length)
        return signal[..., start:end]

    signal = overlap_add(frames * window) / overlap_add(window.square().expand(frames.shape[-2:]))
    return F.pad(signal, (0, end - start - signal.shape[-1]))
