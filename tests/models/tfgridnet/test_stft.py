import pytest
import torch

from avsweep.models.tfgridnet.stft import compute_istft, compute_stft


def test_stft_matches_torch():
    signal = torch.randn(2, 1024)
    window = torch.hann_window(128)
    expected = torch.stft(signal, 128, 32, window=window, pad_mode="constant", return_complex=True)
    torch.testing.assert_close(compute_stft(signal, 128, 32), torch.view_as_real(expected.mT))


@pytest.mark.parametrize("length", [1, 255, 1023, 1024])
@pytest.mark.parametrize("hop", [100, 256])
def test_inverse_restores_every_sample(length, hop):
    signal = torch.randn(2, 3, length)
    torch.testing.assert_close(compute_istft(compute_stft(signal, 512, hop), hop, length), signal)
