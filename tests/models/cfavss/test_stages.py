import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from avsweep.models.cfavss.coarse import CoarseSeparator
from avsweep.models.cfavss.fusion import FAVA, FiLM
from avsweep.models.cfavss.refiner import CoarseToFine, Refiner, RefinerSettings, align_cue
from avsweep.models.cfavss.settings import CoarseModelSettings
from avsweep.models.lips.front_end import LipSettings

SIZES = {
    **{"fft_size": 64, "hop": 32, "blocks": 2, "channels": 4, "hidden": 4, "heads": 2},
    **{"unfold_size": 4, "unfold_hop": 4, "query_size": 16},
}


def build_coarse_stage(**changes):
    return CoarseSeparator(CoarseModelSettings(**SIZES | changes), LipSettings())


def make_inputs(samples=1300):
    return torch.randn(2, samples), torch.randint(256, (2, 2, 2, 88, 88), dtype=torch.uint8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("fusion", ["fava", "film"])
def test_symmetric_stage_swaps_outputs_with_videos(fusion):
    model, (mixture, lips) = build_coarse_stage(symmetric=True, fusion=fusion), make_inputs()
    estimates = model(mixture, lips)
    torch.testing.assert_close(model(mixture, lips.flip(1)), estimates.flip(1))
    assert not torch.allclose(estimates, estimates.flip(1), atol=1e-3)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("output", ["spectrum", "mask"])
def test_stages_are_scale_equivariant_per_example(symmetric, output):
    model = CoarseToFine(
        build_coarse_stage(symmetric=symmetric, output=output),
        RefinerSettings(**SIZES, output=output),
    )
    mixture, lips = make_inputs()
    for whole, alone in zip(model(mixture, lips), model(mixture[1:] / 50, lips[1:]), strict=True):
        assert whole.shape == (2, 2, 1300)
        torch.testing.assert_close(50 * alone, whole[1:], atol=1e-4, rtol=1e-3)


def test_inference_runs_only_the_last_head():
    model, (mixture, lips) = build_coarse_stage(), make_inputs()
    levels = model.estimate_last_levels(mixture, lips, 2)
    model.heads[0].register_forward_hook(lambda *_: pytest.fail("an early head ran"))
    torch.testing.assert_close(model(mixture, lips), levels[-1])


@pytest.mark.parametrize(("fusion", "reach"), [(FAVA, 2), (FiLM, 0)])
def test_video_frame_affects_only_nearby_audio(fusion, reach):
    module = fusion(CoarseModelSettings(**SIZES | {"fft_size": 640, "hop": 320}, lip_window=2))
    grid, lips = torch.randn(1, 30, 321, 4), torch.randn(1, 12, 64)
    changed = lips.clone()
    changed[:, 5] += 1
    moved = (module(grid, changed) != module(grid, lips)).flatten(2).any(-1)[0]
    assert moved.nonzero().flatten().tolist() == list(range(2 * (5 - reach), 2 * (6 + reach)))


def test_align_cue_matches_formula():
    cue, mixture = torch.randn(2, 1, 5, 7, 2)
    for plane in range(2):
        e, y = cue[0, ..., plane].T, mixture[0, ..., plane].T
        expected = e @ (e.T @ y).softmax(dim=0)
        torch.testing.assert_close(align_cue(cue, mixture)[0, ..., plane].T, expected)


def test_masking_refiner_starts_near_coarse_estimate():
    coarse = torch.randn(2, 2, 1300)
    refined = Refiner(RefinerSettings(**SIZES, output="mask"))(coarse.sum(1), coarse)
    assert (refined - coarse).norm() < 0.1 * coarse.norm()


def test_coarse_stage_stays_frozen():
    model = CoarseToFine(build_coarse_stage(), RefinerSettings(**SIZES)).train()
    assert model.refiner.training
    assert not any(module.training for module in model.coarse.modules())
    assert not any(p.requires_grad for p in model.coarse.parameters())


@pytest.mark.parametrize("changes", [{}, {"output": "mask", "unfold_hop": 2}])
def test_both_stages_run_on_the_meta_device(changes):
    sizes = SIZES | {"blocks": 1, "frequency_stride": 4} | changes
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = CoarseToFine(build_coarse_stage(**sizes), RefinerSettings(**sizes))
        assert model(*make_inputs(320)).refined.shape == (2, 2, 320)
    assert counter.get_total_flops() > 0
