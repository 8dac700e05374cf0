"""Each Triton operator against its plain form: on a GPU, or in Triton's interpreter on a CPU."""

import copy
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from avsweep.models.compilation import Fusible
from avsweep.models.gaanet.layers import Conv, ConvNorm, GlobalNorm, PReLU
from avsweep.models.gaanet.network import GAANet
from avsweep.models.gaanet.ops import resampling
from avsweep.models.gaanet.pyramid import SelectionGate
from avsweep.models.gaanet.settings import GAANetSettings
from avsweep.models.tfgridnet.block import AxisRecurrence
from avsweep.models.tfgridnet.settings import GridSettings

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]

# (length, channels). The last gives each program more than its minimum of tiles.
SIZES = [(1, 9), (37, 70)] + ([] if INTERPRETED else [(4101, 640)])


@pytest.fixture(autouse=True)
def disable_tf32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def perturb_weights(module):
    with torch.no_grad():  # norms start as the identity, which would hide their weights
        for weight in module.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return module


def compute_results(function, module, inputs):
    """Return the output, the gradients of the inputs, and those of all weights as one vector."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(module, *inputs)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(output, [*inputs, *module.parameters()], direction.to(output))
    weights = [gradient.flatten() for gradient in gradients[len(inputs) :]]
    results = [output, *gradients[: len(inputs)], *([torch.cat(weights)] if weights else [])]
    return [result.detach().cpu().float() for result in results]


def assert_matches_plain_form(module, inputs, plain=nn.Module.__call__, fused=None, tolerance=1e-3):
    expected = compute_results(plain, perturb_weights(module), inputs)
    module = copy.deepcopy(module).to(DEVICE)
    for child in module.modules():
        if isinstance(child, Fusible):
            child.fused = True
    actual = compute_results(fused or plain, module, [tensor.to(DEVICE) for tensor in inputs])
    for result, reference in zip(actual, expected, strict=True):
        assert (result - reference).norm() <= tolerance * reference.norm()


@pytest.mark.parametrize(("length", "channels"), SIZES)
@pytest.mark.parametrize(
    "build_layer",
    [
        GlobalNorm,
        ConvNorm,
        partial(ConvNorm, outputs=16, bias=True),
        partial(ConvNorm, kernel=3, bias=True),
        partial(ConvNorm, kernel=5, stride=2, bias=True),
        partial(Conv, kernel=5),
    ],
)
def test_convolution_and_norm_match_plain_form(build_layer, length, channels):
    assert_matches_plain_form(build_layer(channels), [0.5 + torch.randn(2, length, channels)])


@pytest.mark.parametrize(("length", "channels"), SIZES)
def test_norm_with_prelu_matches_plain_form(length, channels):
    layers = nn.ModuleList([ConvNorm(channels), PReLU()])
    inputs = [torch.randn(2, length, channels)]
    assert_matches_plain_form(layers, inputs, lambda m, x: m[0](x, m[1]), tolerance=3e-3)


@pytest.mark.parametrize(("length", "channels"), SIZES)
@pytest.mark.parametrize("guide_length", [1, 19, 50])
def test_gate_matches_plain_form(length, channels, guide_length):
    inputs = [torch.randn(2, steps, channels) for steps in (length, guide_length)]
    if length == 1:  # with one step, `resample_nearest` would broadcast
        inputs[1] = inputs[1][:, :2]
    assert_matches_plain_form(SelectionGate(channels, kernel=5), inputs)


@pytest.mark.parametrize(("length", "channels"), SIZES[1:])
def test_pointwise_gate_with_gain_matches_plain_form(length, channels):
    inputs = [torch.randn(2, steps, channels) for steps in (length, 23, 1)]
    assert_matches_plain_form(
        SelectionGate(channels),
        inputs,
        lambda select, level, guide, gain: (
            select(level, resampling.resample_nearest(guide, length)) * gain
        ),
        lambda select, *inputs: select.run_fused(*inputs, upsample_first=True),
    )


@pytest.mark.parametrize(("old", "new"), [(37, 5), (64, 16), (501, 251), (7, 1)])
def test_pooling_and_upsampling_match_plain_form(old, new):
    from avsweep.models.kernels.resampling import resample_sequence

    for plain, get_matrix, lengths in (
        (resampling.pool_average, resampling.get_pool_matrix, (old, new)),
        (resampling.resample_nearest, resampling.get_upsample_matrix, (old, new)),
        (resampling.resample_nearest, resampling.get_upsample_matrix, (new + 1, old)),
    ):
        matrix = get_matrix(*lengths, DEVICE)
        assert_matches_plain_form(
            nn.Identity(),
            [torch.randn(2, lengths[0], 70)],
            lambda _, sequence, plain=plain, length=lengths[1]: plain(sequence, length),
            lambda _, sequence, matrix=matrix: resample_sequence(sequence, matrix),
            tolerance=1e-5,
        )


@pytest.mark.parametrize(
    "changes", [{"n1": 2, "n2": 1}, {"n1": 1, "n2": 0, "variant": "paper", "amf": False}]
)
def test_gaanet_matches_plain_form(changes):
    sizes = {"bottleneck_channels": 16, "audio_channels": 32, "video_channels": 16}
    depth, samples = (1, 100) if INTERPRETED else (4, 16_003)
    model = GAANet(GAANetSettings(**sizes, **changes, depth=depth), 10).eval()
    inputs = [torch.randn(2, samples), torch.randn(2, 5, 10)]
    assert_matches_plain_form(model, inputs, tolerance=0.01)


@pytest.mark.parametrize(("size", "hop"), [(4, 1), (4, 2), (2, 2)])
@pytest.mark.parametrize("hidden", [70] if INTERPRETED else [4, 70, 192])
def test_lstm_matches_plain_form(size, hop, hidden):
    layer = AxisRecurrence(
        GridSettings(channels=8, hidden=hidden, unfold_size=size, unfold_hop=hop)
    )

    def run_fused(layer, grid):
        if INTERPRETED:  # which has no bf16 arithmetic
            update = layer._compute_update_fused(layer.norm(grid).flatten(0, 1))
            return grid + update.reshape(grid.shape)
        with torch.autocast("cuda", torch.bfloat16):
            layer.lstm.forward = None  # torch's layer must not be what runs
            return layer(grid)

    grid = torch.randn(1, 35, 6, 8) if INTERPRETED else torch.randn(3, 90, 64, 8)
    assert_matches_plain_form(
        layer, [grid], fused=run_fused, tolerance=1e-4 if INTERPRETED else 0.03
    )


def test_silence_stays_finite_and_nan_propagates():
    norm = GlobalNorm(16).to(DEVICE)
    norm.fused = True
    sequence = torch.zeros(2, 40, 16, device=DEVICE)
    sequence[1, 7, 3] = torch.nan
    output = norm(sequence)
    assert torch.equal(output[0], F.group_norm(sequence[:1].mT, 1, eps=1e-8)[0].T)
    assert output[1].isnan().all()
