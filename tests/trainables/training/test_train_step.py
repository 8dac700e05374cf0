import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from avsweep.models.compilation import set_activation_checkpointing, uses_activation_checkpointing
from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.recipe import build_chain
from avsweep.trainables.settings import TrainSettings
from avsweep.trainables.training.activation_memory import (
    get_activation_budget,
    measure_saved_bytes,
    select_micro_batch_size,
    split_batch,
)
from avsweep.trainables.training.train_step import TrainStep

STAGES = [("gaanet", 0), ("cfavss", 0), ("cfavss", 1)]


def build_task(recipe, stage, **train):
    section = {"gaanet": [""], "cfavss": ["coarse.", "refine."]}[recipe][stage]
    overrides = {f"{section}train.{name}": value for name, value in train.items()}
    trainings = Configuration.from_preset(recipe, "tiny", {"data.path": "x"} | overrides).trainings
    torch.manual_seed(0)
    training, upstream = trainings[stage], build_chain(trainings[:stage]) if stage else None
    return training.task(training.settings, training.task.build_model(training.settings, upstream))


def make_batch(clips):
    generator = torch.Generator().manual_seed(0)
    voices = torch.randn(clips, 2, 6400, generator=generator)
    lips = torch.randint(256, (clips, 2, 10, 88, 88), generator=generator, dtype=torch.uint8)
    return Batch(voices.sum(1), lips, voices, voices, torch.zeros(clips, 6400))


def run_step(task):
    sizes = []
    task.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0].mixture)))
    loss = TrainStep(task, DistributedContext()).step(make_batch(3), lr_factor=1)
    gradients = torch.cat([p.grad.flatten() for p in task.parameters() if p.requires_grad])
    return sizes, loss.item(), gradients


@pytest.mark.parametrize(("recipe", "stage"), STAGES)
def test_uneven_micro_batches_give_the_whole_batchs_gradients(recipe, stage):
    sizes, loss, gradients = run_step(build_task(recipe, stage, clip_norm=None))
    parts = run_step(build_task(recipe, stage, clip_norm=None, micro_batch=2, recompute=True))
    assert (sizes[-1], parts[0]) == (3, [2, 1])
    assert parts[1] == pytest.approx(loss, rel=1e-4)
    assert (parts[2] - gradients).norm() < 1e-3 * gradients.norm()


@pytest.mark.parametrize(
    ("room", "overrides", "clips", "recomputed"),
    [
        (9, {}, 8, False),
        (5.5, {}, 4, False),
        (1.5, {}, 1, False),
        (0.5, {}, 1, True),
        (0.5, {"recompute": False}, 1, False),
        (3.5, {"micro_batch": 4}, 4, True),
        (9, {"micro_batch": 100}, 8, False),
    ],
)
def test_micro_batch_size_fits_memory_budget(room, overrides, clips, recomputed):
    task, batch = build_task("gaanet", 0), make_batch(8)
    budget = room * measure_saved_bytes(task, split_batch(batch, 1)[0])
    assert select_micro_batch_size(task, batch, TrainSettings(**overrides), budget) == clips
    assert task.model.network.recompute == recomputed


def test_memory_probe_avoids_batch_of_one():
    assert run_step(build_task("gaanet", 0))[0] == [2, 3]
    assert run_step(build_task("gaanet", 0, micro_batch=1))[0] == [1] * 4


@pytest.mark.parametrize(("recipe", "stage"), STAGES)
def test_activation_checkpointing_saves_memory(recipe, stage):
    task = build_task(recipe, stage)
    whole = measure_saved_bytes(task, make_batch(1))
    set_activation_checkpointing(task, True)
    assert measure_saved_bytes(task, make_batch(1)) < whole


def test_memory_probe_preserves_state():
    class Stateful(nn.BatchNorm1d):
        def forward(self, batch):
            return super().forward(batch.reverberant * torch.rand(1) * random.random())

    task, states = Stateful(2), (torch.get_rng_state().tolist(), random.getstate())
    assert measure_saved_bytes(task, make_batch(1)) >= 2 * 6400 * 4
    assert (torch.get_rng_state().tolist(), random.getstate()) == states
    assert task.num_batches_tracked == 0


@pytest.mark.parametrize(("recipe", "stage"), STAGES)
def test_step_does_not_synchronize(recipe, stage):
    """On a GPU, each of these operations would make the host wait."""
    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            called.add(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    train_step = TrainStep(build_task(recipe, stage, micro_batch=2), DistributedContext())
    with Recorder():
        train_step.step(make_batch(3), lr_factor=1)
    assert called & {"_fused_adam_", "_fused_adamw_"}
    assert not called & {"_local_scalar_dense", "nonzero", "masked_select", "equal"}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("recipe", "stage"), STAGES)
def test_host_never_waits_for_a_gpu_step(recipe, stage, precision):
    dist_context, batch = (
        DistributedContext(torch.device("cuda")),
        make_batch(3).to(torch.device("cuda")),
    )
    train_step = TrainStep(
        build_task(recipe, stage, micro_batch=2, precision=precision).cuda(), dist_context
    )
    train_step.step(batch, lr_factor=1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = train_step.step(batch, lr_factor=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def limit_memory(task, max_clips):
    """Make a forward pass on more than `max_clips` run out of memory, unless it is checkpointed."""

    def check_size(_, inputs):
        if len(inputs[0].mixture) > max_clips + uses_activation_checkpointing(task):
            raise torch.OutOfMemoryError

    task.register_forward_pre_hook(check_size)
    return task


@pytest.mark.parametrize(("max_clips", "expected_size"), [(3, 3), (2, 2), (0, 1)])
def test_out_of_memory_halves_the_micro_batch_and_then_recomputes(max_clips, expected_size):
    overrides = {"micro_batch": 5, "clip_norm": None}
    tasks = build_task("gaanet", 0, **overrides), build_task("gaanet", 0, **overrides)
    train_steps = [TrainStep(task, DistributedContext()) for task in tasks]
    for train_step in train_steps:
        train_step.step(make_batch(5), lr_factor=1)
    limit_memory(tasks[1], max_clips)
    expected, actual = (train_step.step(make_batch(5), lr_factor=1) for train_step in train_steps)
    assert (train_steps[1].micro_batch_size, uses_activation_checkpointing(tasks[1])) == (
        expected_size,
        max_clips == 0,
    )
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    expected, actual = (torch.cat([p.grad.flatten() for p in t.parameters()]) for t in tasks)
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_out_of_memory_is_raised_when_nothing_can_be_lowered():
    task = limit_memory(build_task("gaanet", 0, micro_batch=2, recompute=False), max_clips=0)
    with pytest.raises(torch.OutOfMemoryError):
        TrainStep(task, DistributedContext()).step(make_batch(4), lr_factor=1)


@pytest.mark.gpu
def test_step_recovers_from_a_full_gpu():
    dist_context, task = (
        DistributedContext(torch.device("cuda")),
        build_task("gaanet", 0, steps_per_epoch=12).cuda(),
    )

    def allocate_too_much(_, inputs):
        if len(inputs[0].mixture) > 2:
            torch.empty(int(2 * dist_context.gpu_memory_bytes), dtype=torch.uint8, device="cuda")

    task.register_forward_pre_hook(allocate_too_much)
    train_step = TrainStep(task, dist_context)
    assert train_step.step(make_batch(8).to(dist_context.device), lr_factor=1).isfinite()
    assert (train_step.micro_batch_size, train_step.uses_cuda_graph) == (2, True)


def test_memory_budget_follows_the_gpu_fraction(monkeypatch):
    properties = SimpleNamespace(total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    budgets = [
        get_activation_budget(DistributedContext(torch.device("cuda"), gpu_fraction=f))
        for f in (1, 0.25)
    ]
    assert budgets == [48e9, 12e9]


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_recurrent_layer_runs_under_bf16_and_never_in_fp16(device, input_dtype):
    """Without AVX-512, oneDNN cannot create an autocast LSTM for an fp32 input."""
    task, output_types = build_task("cfavss", 0, precision="bf16").to(device), set()
    for module in task.modules():
        if isinstance(module, nn.LSTM):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(input_dtype))
            module.register_forward_hook(lambda _, __, output: output_types.add(output[0].dtype))
    dist_context = DistributedContext(torch.device(device))
    assert (
        TrainStep(task, dist_context)
        .step(make_batch(2).to(dist_context.device), lr_factor=1)
        .isfinite()
    )
    assert output_types in ({torch.float32}, {torch.bfloat16})
