import pytest
import torch

from avsweep.models.tfgridnet.stft import compute_std
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.losses.spectral import compute_reconstruction_loss
from avsweep.trainables.recipes.cfavss.coarse import CoarseLossSettings, build_progressive_targets

NO_DISCRIMINATORS = {"refine.loss.adversarial": 0, "refine.loss.feature_matching": 0}
COARSE_TOGGLES = [
    {"coarse.model.fusion": "film"},
    {"coarse.model.progressive": False},
    {"coarse.model.symmetric": True},
    {"coarse.model.symmetric": True, "coarse.model.fusion": "film", "coarse.model.blocks": 1},
    {"coarse.model.input": "magnitude", "coarse.model.output": "spectrum"},
    {"coarse.model.unfold_hop": 1, "coarse.loss.si_sdr": 0},
]
REFINE_TOGGLES = [
    {},
    {"refine.model.context": "stack", "refine.loss.adversarial": 0},
    {"refine.model.shared_context": False, "refine.loss.feature_matching": 0},
    {"refine.model.output": "spectrum", "refine.loss.over": 0, "refine.loss.pesq": 0},
    NO_DISCRIMINATORS,
]


def list_trainable(module):
    return [p for p in module.parameters() if p.requires_grad]


def test_progressive_targets_attenuate_other_talkers(batch):
    targets = build_progressive_targets(batch, 5, CoarseLossSettings())
    retained = batch.reverberant[:, 0] + batch.noise
    others = batch.mixture - batch.noise - batch.reverberant[:, 0]
    for target, gain in zip(targets, (1, 0.5623, 0.3162, 0.1778, 0), strict=True):
        torch.testing.assert_close(target[:, 0], retained + gain * others, atol=1e-3, rtol=0)


def test_coarse_loss_weighs_the_levels_and_validates_on_the_last(build_tasks, batch):
    task = next(build_tasks(changes={"coarse.loss.early_level_weight": 0.25}))
    scale, settings = compute_std(batch.mixture), task.settings.loss
    estimates = task.model.estimate_last_levels(batch.mixture, batch.lips, 2) / scale
    first = compute_reconstruction_loss(
        estimates[0], batch.mixture[:, None].expand(2, 2, -1) / scale, settings
    )
    last = compute_reconstruction_loss(
        estimates[1], (batch.reverberant + batch.noise[:, None]) / scale, settings
    )
    torch.testing.assert_close(task(batch).loss, 0.2 * first.mean() + 0.8 * last.mean())
    torch.testing.assert_close(task.eval()(batch).loss, last.mean())


@pytest.mark.parametrize(
    "changes", [*(toggle | {"fusion.alpha": 0} for toggle in COARSE_TOGGLES), *REFINE_TOGGLES]
)
def test_every_trainable_parameter_learns(build_tasks, batch, changes):
    for task in build_tasks(changes=changes):
        task(batch).loss.backward()
        learning = [(name, p) for name, p in task.named_parameters() if p.requires_grad]
        assert [name for name, p in learning if p.grad is None or not p.grad.any()] == []
        grouped = [p for group in task.parameter_groups() for p in group["params"]]
        assert sorted(map(id, grouped)) == sorted(map(id, list_trainable(task)))


def test_one_step_of_each_stage_at_paper_size(build_tasks, batch):
    short = Batch(*(x[:1, :, :1] if x.dtype == torch.uint8 else x[:1, ..., :640] for x in batch))
    for task in build_tasks("paper"):
        groups = task.parameter_groups()
        before = [group["params"][-1].clone() for group in groups]
        task(short).loss.backward()
        torch.optim.AdamW(groups, fused=True).step()
        assert all(p.isfinite().all() for p in list_trainable(task))
        for group, old in zip(groups, before, strict=True):
            assert not torch.equal(group["params"][-1], old)


@pytest.mark.parametrize("gain", [1, 0])
@pytest.mark.parametrize("precision", [torch.bfloat16, None])
def test_speech_and_silence_give_finite_gradients(build_tasks, batch, gain, precision):
    batch = Batch(*(gain * tensor for tensor in batch))
    for task in build_tasks("small"):
        with torch.autocast("cpu", precision, enabled=precision is not None):
            outcome = task(batch)
        outcome.loss.backward()
        assert outcome.loss.dtype == outcome.estimate.dtype == torch.float32
        assert outcome.loss.isfinite()
        assert all(p.grad.isfinite().all() for p in list_trainable(task))


@pytest.mark.parametrize("normalize", [True, False])
def test_loudness_changes_only_a_loss_that_is_not_normalized(build_tasks, batch, normalize):
    quiet = Batch(*(x / 16 if x.is_floating_point() else x for x in batch))
    changes = {f"{stage}.loss.normalise": normalize for stage in ("coarse", "refine")}
    for task in build_tasks(changes=changes):
        assert torch.isclose(task(batch).loss, task(quiet).loss) == normalize


def test_loss_is_a_mean_over_examples(build_tasks, batch):
    for task in build_tasks():
        halves = [task(Batch(*(x[i : i + 1] for x in batch))).loss for i in range(2)]
        torch.testing.assert_close(task(batch).loss, sum(halves) / 2, rtol=1e-4, atol=1e-4)


def test_joint_backward_pass_equals_separate_passes(build_tasks, batch):
    weights = {"refine.loss.adversarial": 3, "refine.loss.feature_matching": 7}
    *_, task = build_tasks(changes=weights | {"refine.loss.discriminators.seconds": None})
    task(batch).loss.backward()

    outcome = task.eval()(batch)  # without the adversarial terms
    fakes, reals = (
        task.discriminators((signal / compute_std(batch.mixture)).flatten(0, 1))
        for signal in (outcome.estimate, batch.dry)
    )
    generator, discriminator = outcome.loss, 0
    for fake, real in zip(fakes, reals, strict=True):
        distances = map(torch.nn.functional.l1_loss, fake.features, real.features)
        generator = generator + 3 * (fake.scores - 1).square().mean() + 7 * sum(distances)
        discriminator += (real.scores - 1).square().mean() + fake.scores.square().mean()
    for loss, player in ((generator, task.model), (discriminator, task.discriminators)):
        expected = torch.autograd.grad(loss, list_trainable(player), retain_graph=True)
        actual = tuple(p.grad for p in list_trainable(player))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("term", ["over", "pesq"])
def test_weight_scales_its_term(build_tasks, batch, term):
    tasks = ([*build_tasks(changes={f"refine.loss.{term}": weight})][-1] for weight in (0, 1, 3))
    without, once, thrice = (task.eval()(batch).loss.item() for task in tasks)
    assert once > without
    assert thrice - without == pytest.approx(3 * (once - without), rel=1e-3)


def test_discriminators_have_their_own_group_and_are_saved(build_tasks):
    *_, task = build_tasks()
    _, group = task.parameter_groups()
    assert (group["lr"], group["betas"]) == (2e-4, (0.8, 0.99))
    saved = {tensor.data_ptr() for tensor in task.state_dict().values()}
    assert {p.data_ptr() for p in group["params"]} <= saved


def test_weight_of_zero_builds_nothing(build_tasks):
    *_, task = build_tasks(changes=NO_DISCRIMINATORS | {"refine.loss.pesq": 0})
    assert list(task.children()) == [task.model]
