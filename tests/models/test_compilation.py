import copy
import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from avsweep.models.compilation import compile_for_workload, set_activation_checkpointing
from avsweep.models.gaanet import layers
from avsweep.models.gaanet.network import GAANet
from avsweep.models.gaanet.ops import convolution, reductions, resampling
from avsweep.models.gaanet.settings import GAANetSettings
from avsweep.models.tfgridnet.block import GridBlock
from avsweep.models.tfgridnet.settings import GridSettings

CPU = torch.device("cpu")
SIZES = {"bottleneck_channels": 12, "audio_channels": 20, "video_channels": 8}


def build_model(**changes):
    torch.manual_seed(0)
    model = GAANet(GAANetSettings(**{**SIZES, "n1": 1, "n2": 1, "depth": 3, **changes}), 10)
    with torch.no_grad():  # norms start as the identity, which would hide their weights
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def make_clips(samples, frames=9, count=2):
    generator = torch.Generator().manual_seed(1)
    mixture = torch.randn(count, samples, generator=generator)
    return mixture, torch.randn(count, frames, 10, generator=generator)


def run_forward_backward(model, *inputs):
    """Return the output and all gradients, with a fixed seed."""
    torch.manual_seed(1)
    model.zero_grad()
    output = model(*inputs)
    output.square().mean().backward()
    return output, torch.cat([p.grad.flatten() for p in model.parameters()])


def assert_close(actual, expected, tolerance=1e-4):
    for first, second in zip(actual, expected, strict=True):
        assert (first - second).norm() < tolerance * second.norm()


@pytest.fixture
def as_if_compiling(monkeypatch):
    """Selects the code paths that the compiler traces, without compiling them."""

    def enable_compiled_forms():
        for module in (convolution, layers, reductions, resampling):
            monkeypatch.setattr(module, "is_compiling", lambda: True)

    return enable_compiled_forms


@pytest.mark.parametrize("variant", ["released", "paper"])
@pytest.mark.parametrize(("samples", "frames"), [(1, 1), (100, 60), (641, 1), (1003, 9), (984, 4)])
def test_compiled_forms_match_torch_kernels(as_if_compiling, variant, samples, frames):
    model, inputs = build_model(variant=variant, n1=2, depth=4), make_clips(samples, frames)
    expected = run_forward_backward(model, *inputs)
    as_if_compiling()
    assert_close(run_forward_backward(model, *inputs), expected, 1e-3)


def test_resampling_tables_match_torch_kernels(as_if_compiling):
    # Above some length, torch's nearest step differs from that of exact division.
    lengths = [*itertools.combinations_with_replacement(range(2, 14), 2), (8003, 16005)]
    as_if_compiling()
    for short, long in lengths:
        few, many = (torch.randn(1, n, 4, requires_grad=True) for n in (short, long))
        for sequence, actual, expected in (
            (
                few,
                resampling.upsample_lazily(few, long, doubles=True).plan,
                resampling.resample_nearest(few, long),
            ),
            (
                many,
                resampling.upsample_lazily(many, short).plan,
                resampling.resample_nearest(many, short),
            ),
            (many, resampling.plan_pool(long, short, CPU), resampling.pool_average(many, short)),
        ):
            outputs, weights = (actual.apply_to(sequence), expected), torch.randn_like(expected)
            torch.testing.assert_close(*outputs)
            torch.testing.assert_close(
                *(torch.autograd.grad(o, sequence, weights) for o in outputs)
            )


def test_large_and_small_dense_convs_match(monkeypatch):
    model, inputs = build_model(), make_clips(1003)
    expected = run_forward_backward(model, *inputs)
    monkeypatch.setattr(convolution, "_LARGE_PRODUCT", 0)
    assert_close(run_forward_backward(model, *inputs), expected)


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_dropout_has_expected_rate_and_mean(rate):
    torch.manual_seed(0)
    dropped = layers.Dropout(rate)(torch.ones(3, 101, 333))
    for quarter in range(4):  # each comes from another part of the random numbers
        part = dropped.flatten()[quarter::4]
        assert (part == 0).float().mean() == pytest.approx(rate, abs=0.01)
        assert part.mean() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("kind", ["gaanet", "tfgridnet"])
def test_activation_checkpointing_preserves_gradients(kind):
    model, inputs = build_model(n1=2, dropout=0.5), make_clips(640)
    if kind == "tfgridnet":
        model = GridBlock(GridSettings(fft_size=32, hop=16, channels=8, hidden=6))
        inputs = [torch.randn(2, 5, 17, 8)]
    expected = run_forward_backward(model, *inputs)
    set_activation_checkpointing(model, True)
    assert_close(run_forward_backward(model, *inputs), expected, 1e-6)


def test_small_workload_is_not_compiled():
    with torch.device("meta"):
        model = GAANet(GAANetSettings(), 512)
    compile_for_workload(model, 10 * 32_000, CPU)
    assert not model.audio.compiled


@pytest.mark.slow
def test_one_compilation_serves_all_widths():
    def count_graphs(model, inputs):
        expected = run_forward_backward(copy.deepcopy(model), *inputs)
        compile_for_workload(model, 1e12, CPU)
        actual = run_forward_backward(model, *inputs)
        assert_close(actual, expected)
        torch.testing.assert_close(run_forward_backward(model, *inputs), actual, rtol=0, atol=0)
        return counters["stats"]["unique_graphs"]

    before = counters["stats"]["unique_graphs"]
    graphs = count_graphs(build_model(), make_clips(1003))
    assert graphs > before + 1
    assert (
        count_graphs(build_model(dropout=0.37, drop_path=0.2, n2=2), make_clips(2010, 13, count=3))
        == graphs
    )
    assert (
        count_graphs(build_model(depth=5, n1=2, amf=False, window=32), make_clips(3777, 70))
        == graphs
    )


@pytest.mark.slow
def test_missing_compiler_warns_once_and_runs_eagerly(tmp_path):
    environment = os.environ | {"CXX": "absent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "always::UserWarning", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("EagerFallbackWarning: torch.compile does not work") == 1


if __name__ == "__main__":
    for model in (build_model(), build_model(n2=2)):
        compile_for_workload(model, 1e12, CPU)
        run_forward_backward(model, *make_clips(640))
