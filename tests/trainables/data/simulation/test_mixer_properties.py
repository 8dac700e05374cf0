"""Mixtures under random settings, from fixed seeds."""

import numpy as np
import pytest
import torch

from avsweep.trainables.data.datasets import DynamicMixingDataset


def compute_ratio_db(signal, other):
    return 10 * np.log10(float(signal.square().sum() / other.square().sum()))


@pytest.mark.parametrize("seed", range(8))
def test_mixtures_sum_keep_their_levels_and_follow_seed_and_number(empty, seed):
    rng = np.random.default_rng(seed)
    index, settings = empty.add_speakers(speakers=12, clips=1).open_data(
        validation_share=0.3,
        test_share=0.3,
        talkers=rng.dirichlet([1, 1, 1]).tolist(),
        ratio_db=sorted(rng.uniform(-20, 20, 2)),
        snr_db=sorted(rng.uniform(-10, 30, 2)),
        rirs="simulated" if seed & 1 else None,
        noise="simulated" if seed & 2 else None,
        segment_seconds=rng.uniform(0.2, 0.48),
    )
    mixtures, again, other = (DynamicMixingDataset(index, settings, seed + n) for n in (0, 0, 1))
    examples = {number: mixtures[number] for number in rng.integers(2**40, size=6).tolist()}
    for number, example in reversed(examples.items()):
        assert all(map(torch.equal, example, again[number]))
        assert not torch.equal(example.mixture, other[number].mixture)

        scene, speech = mixtures.get_scene(number), example.mixture - example.noise
        assert len({talker.clip.speaker for talker in scene.talkers}) == len(scene.talkers)
        unseen = speech - example.reverberant.sum(0)
        assert (unseen.abs().max() > 1e-5) == (len(scene.talkers) > 2)
        assert example.mixture.abs().max() <= 1

        ratio, (low, high) = compute_ratio_db(*example.reverberant), settings.ratio_db
        first, second = (talker.level_db for talker in scene.talkers[:2])
        assert ratio == pytest.approx(first - second, abs=0.01)
        assert low <= ratio <= high or low <= -ratio <= high
        if settings.noise:
            assert compute_ratio_db(speech, example.noise) == pytest.approx(
                scene.noise.snr_db, abs=0.01
            )
            assert settings.snr_db[0] <= scene.noise.snr_db <= settings.snr_db[1]
        else:
            assert not example.noise.any()
