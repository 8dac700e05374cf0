import numpy as np
import pytest
import torch
from torch import nn

from avsweep.models import compilation
from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.inference.separator import Separator

TONES = (300, 2100)


def make_voices(seconds):
    """Return two tones with rising envelopes, so that a misplaced sample is detectable."""
    time = np.arange(round(seconds * 16000)) / 16000
    swell = 0.1 + 0.03 * np.sin(1.3 * time)
    return np.stack([swell * np.sin(2 * np.pi * tone * time + tone) for tone in TONES])


def make_faces(seconds):
    return np.full((2, round(seconds * 25), 96, 96), [[[[1]]], [[[2]]]], np.uint8)


class Oracle(nn.Module):
    """Returns the low tone for lips of gray level 1, else the high one, at any gain."""

    def __init__(self, gain=lambda: 1.0, leak=0.0):
        super().__init__()
        self.gain, self.leak, self.seen = gain, leak, []

    def forward(self, mixture, lips):
        assert mixture.shape[1] == 640 * lips.shape[2]
        self.seen.append((mixture[0], lips[0]))
        spectrum = torch.fft.rfft(mixture[0])
        low = torch.fft.irfft(spectrum * (torch.fft.rfftfreq(mixture.shape[1]) < 1 / 16))
        parts = [low if face[0, 0, 0] == 1 else mixture[0] - low for face in lips[0]]
        return torch.stack([self.gain() * (p + self.leak * mixture[0]) + 0.3 for p in parts])[None]


def build_separator(network, speakers_per_pass=1):
    return Separator(network, lambda outputs: outputs, speakers_per_pass, None, torch.device("cpu"))


def compute_ratio_db(estimate, reference):
    return 10 * np.log10(np.square(reference).sum(-1) / np.square(estimate - reference).sum(-1))


@pytest.mark.parametrize("seconds", [0.05, 1.013, 9, 9.001, 31.5])
def test_voices_have_the_mixtures_length_and_their_own_level_and_sign(seconds):
    sources = make_voices(seconds)
    actual = build_separator(Oracle(lambda: -37)).separate(sources.sum(0), make_faces(seconds))
    assert (actual.shape, actual.dtype) == (sources.shape, np.float32)
    assert compute_ratio_db(actual, sources).min() > 20


def test_per_chunk_gain_and_sign_changes_are_corrected():
    rng, sources = np.random.default_rng(0), make_voices(40)
    network = Oracle(lambda: rng.choice([-1, 1]) * 10 ** rng.uniform(-1.5, 1.5))
    actual = build_separator(network).separate(sources.sum(0), make_faces(40), chunk_seconds=3)
    assert len(network.seen) > 15
    assert abs(actual - sources)[:, 100:-100].max() < 0.002


def test_residual_during_pause_is_not_amplified():
    sources = make_voices(60)
    sources[0, : 40 * 16000] = 0
    actual = build_separator(Oracle(lambda: 5, leak=0.05)).separate(
        sources.sum(0), make_faces(60)[0]
    )
    assert actual[: 39 * 16000].std() < 0.15 * sources[1].std()
    assert compute_ratio_db(actual[41 * 16000 :], sources[0, 41 * 16000 :]) > 20


def test_loud_mixture_does_not_clip_and_silence_stays_silent():
    sources = 20 * make_voices(30)
    sources[:, : 12 * 16000] = 0
    actual = build_separator(Oracle()).separate(sources.sum(0), make_faces(30))
    assert 0.95 < abs(actual).max() <= 0.9901
    assert not actual[:, : 9 * 16000].any()


def test_each_chunk_gets_its_own_frames_and_the_training_level():
    frames = np.arange(250)
    lips = np.broadcast_to(frames[:-3, None, None], (247, 96, 96)).astype(np.uint8)
    network = Oracle()
    build_separator(network).separate(np.repeat(frames, 640) * 1e-6, lips, chunk_seconds=2)
    for mixture, seen in network.seen:
        audible = (mixture[::640] / (mixture[640] - mixture[0])).round().clip(max=246)
        assert seen[0, :, 0, 0].tolist() == audible.tolist()
        assert (seen.shape[2:], mixture.std()) == ((88, 88), pytest.approx(0.0707, rel=0.01))


def test_model_of_two_speakers_gets_a_black_video_for_the_missing_face():
    network, sources = Oracle(), make_voices(2)
    actual = build_separator(network, speakers_per_pass=2).separate(
        sources.sum(0), make_faces(2)[0]
    )
    assert compute_ratio_db(actual, sources[0]) > 20
    assert network.seen[0][1].amax(dim=(1, 2, 3)).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("mixture", "lips", "cause"),
    [
        (make_voices(2).T, make_faces(2), r"expected a float mixture of shape \(time,\)"),
        (make_voices(2)[0] * np.nan, make_faces(2), "not finite"),
        (make_voices(2)[0], make_faces(1), "is 1.00 s long, but the mixture is 2.00 s"),
        (make_voices(2)[0], make_faces(2) / 255, "expected grayscale uint8"),
        (make_voices(2)[0], [make_faces(2)[0]] * 3, "one or two faces"),
    ],
)
def test_invalid_arrays_are_rejected(mixture, lips, cause):
    with pytest.raises(BadInput, match=cause):
        build_separator(Oracle()).separate(mixture, lips)


def test_network_is_compiled_once_workload_is_large(monkeypatch):
    class Heavy(Oracle, compilation.Compilable):
        compiled = False

        def get_activations_per_sample(self):
            return 2**31 / (5 * 16000)

        def set_compiled(self, compiled):
            self.compiled = compiled

        def is_compiled(self):
            return self.compiled

    monkeypatch.setattr(compilation, "_has_compiler", lambda device: True)
    model = build_separator(network := Heavy())
    for expected in (False, True):
        model.separate(make_voices(2).sum(0), make_faces(2))
        assert network.compiled == expected
