import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from avsweep.models.gaanet.filterbank import FourierFilterbank
from avsweep.models.gaanet.layers import GlobalNorm
from avsweep.models.gaanet.network import GAANet
from avsweep.models.gaanet.settings import GAANetSettings
from avsweep.models.gaanet.state_dict_adapter import convert_released_state_dict

REFERENCE = Path(__file__).parent / "reference"
SIZES = {"bottleneck_channels": 12, "audio_channels": 20, "video_channels": 8}
VARIANTS = ["released", "paper"]


def build_model(**changes):
    torch.manual_seed(0)
    settings = GAANetSettings(**{**SIZES, "n1": 2, "n2": 1, "depth": 2, **changes})
    return GAANet(settings, lip_features=10)


def make_inputs(samples=640, frames=9):
    generator = torch.Generator().manual_seed(1)
    mixture = torch.randn(3, samples, generator=generator)
    return mixture, torch.randn(3, frames, 10, generator=generator)


def count_parameters(model):
    return sum(p.numel() for p in model.parameters())


def compute_relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize("case", ["a", "b"])
@pytest.mark.parametrize(("name", "toggles"), [("gaanet", True), ("iianet", False)])
def test_matches_the_authors_output(name, toggles, case):
    with np.load(REFERENCE / f"{name}_small.npz") as file:
        arrays = {key: torch.from_numpy(value) for key, value in file.items()}
    weights = {k.removeprefix("weights/"): v for k, v in arrays.items() if "weights/" in k}
    model = build_model(n1=4, n2=2, depth=3, gga=toggles, amf=toggles).eval()
    model.load_state_dict(convert_released_state_dict(weights))
    estimate = model(arrays[f"{case}/mixture"], arrays[f"{case}/lips"].mT)
    assert compute_relative_error(estimate, arrays[f"{case}/estimate"][:, 0]) < 1e-4


@pytest.mark.parametrize(
    ("toggles", "parameters", "gmacs"), [(True, 3_169_406, 17.2), (False, 3_036_670, 17.1)]
)
def test_paper_size_has_published_parameters_and_macs(toggles, parameters, gmacs):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = GAANet(GAANetSettings(gga=toggles, amf=toggles), lip_features=512).eval()
        model(torch.empty(1, 16_000), torch.empty(1, 25, 512))
    assert count_parameters(model) == parameters
    # The authors' count is a little higher: it includes the depthwise 1x1 convolutions.
    assert counter.get_total_flops() / 2e9 == pytest.approx(gmacs, rel=0.02)


CHANGES = {
    "n1": 3,
    "n2": 2,
    "depth": 3,
    "gga": False,
    "amf": False,
    "bottleneck_channels": 6,
    "audio_channels": 6,
    "video_channels": 6,
    "window": 32,
    "filterbank": "stft",
    "dropout": 0.5,
    "drop_path": 0.5,
    "token_dropout": 0.6,
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", GAANetSettings.model_fields)
def test_each_setting_changes_the_output(name, variant):
    value = {**CHANGES, "variant": "paper" if variant == "released" else "released"}[name]
    training = "drop" in name
    before = build_model(variant=variant).train(training)(*make_inputs())
    after = build_model(**{"variant": variant, name: value}).train(training)(*make_inputs())
    assert compute_relative_error(after, before) > 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("n1", "n2"), [(1, 0), (1, 1), (2, 0)])
def test_every_parameter_gets_a_gradient(variant, n1, n2):
    for gga, amf, depth in itertools.product([False, True], [False, True], [1, 3]):
        model = build_model(variant=variant, n1=n1, n2=n2, gga=gga, amf=amf, depth=depth)
        model(*make_inputs(128)).square().mean().backward()
        assert [name for name, p in model.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("amf", [False, True])
@pytest.mark.parametrize(("samples", "frames"), [(1, 1), (12, 1), (15, 2), (641, 1), (1003, 3)])
def test_any_length_works_and_clips_do_not_mix(samples, frames, amf):
    model, (mixture, lips) = build_model(depth=5, amf=amf).eval(), make_inputs(samples, frames)
    estimate = model(mixture, lips)
    assert estimate.shape == mixture.shape
    assert compute_relative_error(model(mixture[1:2], lips[1:2]), estimate[1:2]) < 1e-4


@pytest.mark.parametrize("filterbank", ["learned", "stft"])
def test_silence_gives_silence_and_finite_gradients(filterbank):
    model, (mixture, lips) = build_model(filterbank=filterbank), make_inputs()
    estimate = model(0 * mixture, 0 * lips)
    (estimate - mixture).square().mean().backward()
    assert not estimate.any()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("filterbank", ["learned", "stft"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_is_close_to_fp32(variant, filterbank):
    model = build_model(variant=variant, filterbank=filterbank).eval()
    with torch.autocast("cpu", torch.bfloat16):
        estimate = model(*make_inputs())
    estimate.square().mean().backward()
    assert 0 < compute_relative_error(estimate, model(*make_inputs())) < 0.1
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("variant", VARIANTS)
def test_token_depends_on_lips(variant):
    model, (mixture, lips) = build_model(variant=variant).eval(), make_inputs()
    token = model.embed(mixture, lips)
    assert token.shape == (3, SIZES["audio_channels"])
    assert compute_relative_error(model.embed(mixture, lips.roll(1, 0)), token) > 1e-3
    assert build_model(variant=variant, gga=False).embed(mixture, lips) is None


@pytest.mark.parametrize(("window", "samples"), [(4, 7), (16, 1), (16, 28), (64, 1001)])
def test_stft_round_trips(window, samples):
    bank = FourierFilterbank(window)
    waveform = make_inputs(samples)[0]
    assert compute_relative_error(bank.decode(bank.encode(waveform), samples), waveform) < 1e-4


def test_stft_steps_align_with_clip():
    burst = F.pad(torch.ones(1, 16), (48, 96))
    energy = FourierFilterbank(64).encode(burst).abs().square().sum(2)[0]
    assert (len(energy), energy.argmax()) == (160 // 16, 48 // 16)


def test_norm_stays_accurate_on_a_long_clip():
    sequence = 3 + torch.randn(1, 240_000, 16, generator=torch.Generator().manual_seed(0))
    expected = F.layer_norm(sequence.double(), sequence.shape[1:], eps=1e-8)
    assert compute_relative_error(GlobalNorm(16)(sequence), expected) < 1e-4


@pytest.mark.parametrize("bad", [{"n1": 0}, {"n2": -1}, {"window": 18}, {"dropout": 1}])
def test_invalid_settings_are_rejected(bad):
    with pytest.raises(ValidationError):
        GAANetSettings(**bad)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("amf", "samples"), [(False, 1003), (True, 1003), (True, 160_000)])
def test_gpu_output_and_gradients_match_cpu(variant, amf, samples):
    def run_forward_backward(model, device):
        estimate = model.to(device)(*(tensor.to(device) for tensor in make_inputs(samples)))
        estimate.square().mean().backward()
        return estimate.cpu(), torch.cat([p.grad.flatten() for p in model.parameters()]).cpu()

    model = build_model(variant=variant, amf=amf).eval()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        on_gpu = run_forward_backward(copy.deepcopy(model), "cuda")
    for actual, expected in zip(on_gpu, run_forward_backward(model, "cpu"), strict=True):
        assert compute_relative_error(actual, expected) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("filterbank", ["learned", "stft"])
def test_autocast_on_a_gpu_is_close_to_the_cpu(dtype, filterbank):
    model = build_model(filterbank=filterbank).eval()
    expected = model(*make_inputs())
    with torch.autocast("cuda", dtype):
        estimate = model.cuda()(*(tensor.cuda() for tensor in make_inputs()))
    estimate.square().mean().backward()
    assert compute_relative_error(estimate.cpu(), expected) < 0.1
    assert all(p.grad.isfinite().all() for p in model.parameters())
