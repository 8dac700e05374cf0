import warnings

import pytest
import torch
from torch import nn

from avsweep.models import compilation
from avsweep.models.compilation import Compilable, EagerFallbackWarning, is_compiled
from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.training import gradient_check
from avsweep.trainables.training.train_step import TrainStep


class Network(Compilable):
    """Its compiled form multiplies the gradient by `factor`, or fails if that is None."""

    def __init__(self, factor):
        super().__init__()
        self.filter, self.dropout = nn.Conv1d(1, 1, 9, padding=4), nn.Dropout(0.2)
        self.factor, self.compiled, self.eager_calls = factor, False, 0

    def forward(self, mixture, lips):
        output = self.filter(self.dropout(mixture)[:, None])[:, 0] + lips.mean()
        self.eager_calls += not self.compiled
        return output.detach().lerp(output, self.factor) if self.compiled else output

    def get_activations_per_sample(self):
        return 1

    def set_compiled(self, compiled):
        self.compiled = compiled

    def is_compiled(self):
        return self.compiled


@pytest.fixture(autouse=True)
def clear_check_cache(monkeypatch):
    monkeypatch.setattr(gradient_check, "_mismatches", {})
    monkeypatch.setattr(compilation, "_has_compiler", lambda device: True)


def run_step(network=None, device="cpu", **train):
    overrides = {"data.path": "synthetic", "train.clip_norm": None, "train.compile": True}
    overrides |= {f"train.{key}": value for key, value in train.items()}
    (training,) = Configuration.from_preset("gaanet", "tiny", overrides).trainings
    torch.manual_seed(0)
    task = training.task(training.settings, training.task.build_model(training.settings, None))
    if network:
        task.model.network = network()
    voices, lips = torch.randn(3, 2, 6400), torch.randint(256, (3, 2, 10, 88, 88)).byte()
    batch, dist_context = (
        Batch(voices.sum(1), lips, voices, voices, voices[:, 0]),
        DistributedContext(torch.device(device)),
    )
    TrainStep(task.to(device), dist_context).step(batch.to(dist_context.device), lr_factor=1)
    return task, torch.cat([weight.grad.flatten() for weight in task.parameters()])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_correct_gradients_are_checked_once_and_leave_the_step_unchanged(precision):
    _, expected = run_step(lambda: Network(1.0), precision=precision, compile=False)
    with warnings.catch_warnings(action="error", category=EagerFallbackWarning):
        first, actual = run_step(lambda: Network(1.0), precision=precision)
        second, _ = run_step(lambda: Network(1.0), precision=precision)
    assert is_compiled(first) and is_compiled(second)
    assert first.model.network.eager_calls > 0 and second.model.network.eager_calls == 0
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("factor", "reason"),
    [(0.9, "differ from eager ones by 10.0%"), (torch.nan, "differ from"), (None, "TypeError")],
)
def test_wrong_gradients_fall_back_to_eager_ones(factor, reason):
    _, expected = run_step(lambda: Network(factor), compile=False)
    for _ in range(2):  # the second from the stored result
        with pytest.warns(EagerFallbackWarning, match=reason):
            task, actual = run_step(lambda: Network(factor))
        assert not is_compiled(task)
        torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
def test_faulty_kernel_falls_back_to_eager_code(monkeypatch):
    from avsweep.models.kernels import affine

    backward = affine._Affine.backward
    monkeypatch.setattr(affine._Affine, "backward", lambda ctx, gradient: backward(ctx, -gradient))
    with pytest.warns(EagerFallbackWarning, match="differ from eager ones"):
        task, actual = run_step(device="cuda")
    _, expected = run_step(device="cuda", compile=False)
    assert not is_compiled(task)
    assert (actual - expected).norm() < 0.01 * expected.norm()
