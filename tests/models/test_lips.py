import pytest
import torch

from avsweep.models.lips.front_end import LipSettings, build_front_end


@pytest.fixture
def front_end():
    torch.manual_seed(0)
    return build_front_end(LipSettings(features=6, widths=(3, 4)))


@pytest.mark.parametrize("frames", [1, 7])
def test_features_are_per_frame_and_batch_independent(front_end, frames):
    lips = torch.randint(256, (2, frames, 88, 88), dtype=torch.uint8)
    features = front_end(lips)
    assert features.shape == (2, frames, front_end.features) == (2, frames, 6)
    torch.testing.assert_close(features[:1], front_end(lips[:1]))
    assert not torch.allclose(features[0], features[1])


def test_features_are_brightness_invariant(front_end):
    lips = torch.randint(200, (1, 5, 88, 88), dtype=torch.uint8)
    torch.testing.assert_close(front_end(lips + 50), front_end(lips), atol=1e-4, rtol=0)


@pytest.mark.parametrize("gray", [0, 107])
def test_blank_clip_gives_finite_features_and_gradients(front_end, gray):
    features = front_end(torch.full((1, 5, 88, 88), gray, dtype=torch.uint8))
    features[..., 0].sum().backward()
    assert features.isfinite().all()
    assert all(p.grad.isfinite().all() for p in front_end.parameters())
