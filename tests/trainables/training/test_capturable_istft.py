import pytest
import torch

from avsweep.trainables.training.capturable_istft import compute_istft, use_capturable_istft


@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal")
@pytest.mark.parametrize("shape", [(500,), (3, 500)])
@pytest.mark.parametrize("length", [None, 450, 505])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hop_length": 20, "window": torch.hann_window(64)},
        {"win_length": 41, "window": torch.hamming_window(41), "normalized": True},
        {"center": False, "hop_length": 30, "window": torch.hamming_window(64)},
        {"onesided": False},
        {"onesided": False, "return_complex": True},
    ],
)
def test_capturable_istft_matches_torch(shape, length, options):
    torch.manual_seed(0)
    spectrum = torch.stft(torch.randn(shape), 64, **options | {"return_complex": True})
    spectrum = (spectrum * torch.rand(spectrum.shape)).requires_grad_()
    outputs = [f(spectrum, 64, length=length, **options) for f in (compute_istft, torch.istft)]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    direction = torch.randn_like(outputs[0])
    gradients = [torch.autograd.grad(output, spectrum, direction) for output in outputs]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_torch_istft_is_restored_after_an_error():
    original = torch.istft
    with pytest.raises(ZeroDivisionError), use_capturable_istft():
        assert torch.istft is compute_istft
        raise ZeroDivisionError
    assert torch.istft is original
