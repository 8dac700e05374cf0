import dataclasses
import math
import subprocess
import sys
import tracemalloc

import fast_bss_eval
import numpy as np
import pytest
import soundfile
from pesq import pesq
from pystoi import stoi
from scipy import linalg, signal

from avsweep.reports import results
from avsweep.trainables.metrics import perceptual
from avsweep.trainables.metrics.registry import METRICS, Scorer

PLAIN = {name for name, metric in METRICS.items() if metric.model_provider is None}
FLOORS = dict.fromkeys(PLAIN, -50.0) | {"pesq": 1.0, "stoi": 0.0, "estoi": 0.0}
FLOORS |= {"pesq_nb": 1.0, "pesq_nb_raw": -0.5}
PERCEPTUAL = {"pesq", "pesq_nb", "pesq_nb_raw", "stoi", "estoi"}


def make_bursts(seconds, period=0.8):
    """Return a buzz that is active for most of each period."""
    time = np.arange(round(seconds * 16000)) / 16000
    buzz = signal.sawtooth(2 * np.pi * (130 * time + 3 * np.sin(5 * time)))
    return 0.2 * buzz * (1.2 + np.sin(25 * time)) * (time % period < 0.6 * period)


def make_noise(length, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, length)


SPEECH = make_bursts(1.6)
MIXTURE = SPEECH + make_noise(len(SPEECH))
ESTIMATE = SPEECH + 0.1 * make_noise(len(SPEECH), 1)


def compute_scores(reference, estimate, names=PLAIN):
    return Scorer(reference, reference + make_noise(len(reference))).score_estimate(estimate, names)


@pytest.fixture
def recordings(shared):
    return [soundfile.read(shared / f"data/pesq/speech{x}.wav")[0] for x in ("", "_bab_0dB")]


def test_scores_match_published_values(recordings):
    expected = {"pesq": 1.0832337, "stoi": 0.6739177}
    assert compute_scores(*recordings, expected) == pytest.approx(expected, abs=1e-6)


def test_reference_and_estimate_are_not_swapped():
    estimate = signal.lfilter(*signal.butter(4, 0.2), ESTIMATE)
    scores, swapped = compute_scores(SPEECH, estimate), compute_scores(estimate, SPEECH)
    assert scores["pesq"] == pytest.approx(pesq(16000, SPEECH, estimate, "wb"), abs=1e-3)
    assert scores["stoi"] == pytest.approx(stoi(SPEECH, estimate, 16000))
    assert scores["estoi"] == pytest.approx(stoi(SPEECH, estimate, 16000, extended=True), abs=5e-3)
    assert abs(scores["pesq"] - swapped["pesq"]) > 0.1
    assert scores["sdr"] > swapped["sdr"] + 3  # a filter can remove the treble, not restore it


def test_scale_invariant_ratios_match_construction():
    expected, unwanted = (np.sin(2 * np.pi * cycles * np.arange(800) / 800) for cycles in (5, 9))
    scorer = Scorer(expected, expected + 0.5 * unwanted)
    assert scorer.score_estimate(
        -3 * (expected + 0.1 * unwanted + 0.1), PLAIN - {"sdr", "sdri", "pesq_nb", "pesq_nb_raw"}
    ) == (
        pytest.approx(
            {
                "si_snr": 20,
                "si_snri": 20 - 10 * math.log10(4),
                "si_sdr": 10 * math.log10(0.5 / (0.005 + 0.01)),
                **dict.fromkeys(["pesq", "stoi", "estoi"], math.nan),
            },
            nan_ok=True,
        )
    )
    assert scorer.score_estimate(unwanted, ["si_snr"]) == {"si_snr": -50}


@pytest.mark.parametrize("band", [0.99, 0.4])
def test_sdr_is_the_least_squares_fit_of_512_taps(band):
    reference = signal.lfilter(*signal.butter(6, band), SPEECH[:2500]) * np.hanning(2500)
    reference = np.round(reference * 2**15) / 2**15  # as in a 16-bit file
    mixture = reference + make_noise(2500)
    estimate = signal.lfilter(make_noise(700, 2) * 0.99 ** np.arange(700), 1, reference)
    estimate += 0.1 * make_noise(2500, 3)
    delayed = linalg.convolution_matrix(reference, 512)
    padded = np.pad(np.stack([estimate, mixture], axis=1), ((0, 511), (0, 0)))
    fitted = delayed @ np.linalg.lstsq(delayed, padded)[0]
    own, base = 10 * np.log10(np.square(fitted).sum(0) / np.square(padded - fitted).sum(0))
    scores = Scorer(reference, mixture).score_estimate(estimate, ["sdr", "sdri"])
    assert scores == pytest.approx({"sdr": own, "sdri": own - base}, abs=0.01)


def test_sdr_of_real_speech_matches_fast_bss_eval(recordings):
    reference, degraded = recordings
    filtered = signal.lfilter(*signal.butter(2, 0.3), 0.7 * reference + 0.3 * degraded)
    for estimate in (degraded, filtered):
        (expected,) = fast_bss_eval.sdr(reference[None], estimate[None], filter_length=512)
        assert compute_scores(reference, estimate, ["sdr"])["sdr"] == pytest.approx(
            expected, abs=0.01
        )


@pytest.mark.parametrize("level", [0.0, 0.3, math.nan])
def test_silent_or_broken_reference_has_no_score(level):
    reference = np.full_like(SPEECH, level)
    for estimate in (ESTIMATE, 0 * ESTIMATE):
        assert all(
            map(math.isnan, Scorer(reference, MIXTURE).score_estimate(estimate, PLAIN).values())
        )


@pytest.mark.parametrize(
    ("reference", "missing"),
    [
        (SPEECH[:3200], PERCEPTUAL),
        (np.pad(SPEECH[:1600], 16000), PERCEPTUAL),
        (SPEECH[:300], PERCEPTUAL | {"sdr", "sdri"}),
        (SPEECH[:0], set(PLAIN)),
    ],
)
def test_too_little_speech_has_no_score_whatever_the_estimate(reference, missing):
    for estimate in (reference, make_noise(len(reference)), 0 * reference):
        scores = compute_scores(reference, estimate)
        assert {name for name, value in scores.items() if math.isnan(value)} == missing


@pytest.mark.parametrize("value", [0.0, 0.3, math.nan, math.inf])
def test_silent_or_broken_estimate_gets_the_floor(value):
    estimate = np.full_like(SPEECH, value)
    if not math.isfinite(value):
        estimate[1:] = SPEECH[1:]
    assert compute_scores(SPEECH, estimate) == FLOORS


@pytest.mark.parametrize("reference", [SPEECH, np.sin(0.1 * np.arange(16000)) * np.hanning(16000)])
def test_odd_estimates_score_finitely_and_no_lower_than_silence(reference):
    click = np.eye(1, len(reference), len(reference) - 1)[0]
    scorer = Scorer(reference, reference + make_noise(len(reference)))
    for estimate in (click, make_noise(len(reference), 1), reference):
        scores = scorer.score_estimate(estimate, PLAIN)
        assert all(FLOORS[name] <= value < 200 for name, value in scores.items())
    assert min(scores["si_snr"], scores["si_sdr"], scores["sdr"]) > 90
    assert scores["pesq"] > 4.5


def test_level_and_precision_do_not_matter():
    expected = compute_scores(SPEECH, ESTIMATE)
    for gain in (1e-30, 1e30):
        scores = compute_scores(SPEECH.astype(np.float32), (gain * ESTIMATE).astype(np.float32))
        assert scores == pytest.approx(expected, abs=1e-3)


def test_scores_are_deterministic_and_preserve_global_rng():
    half_silent = ESTIMATE * (np.arange(len(SPEECH)) < 10000)
    scorer = Scorer(SPEECH, MIXTURE)
    np.random.seed(1)
    first = scorer.score_estimate(half_silent, PLAIN)
    assert np.random.random() == np.random.RandomState(1).random()
    assert scorer.score_estimate(MIXTURE, ["si_snri", "sdri"]) == {"si_snri": 0, "sdri": 0}
    assert scorer.score_estimate(half_silent, PLAIN) == first


def test_two_minutes_with_sixty_bursts_do_not_crash_pesq():
    reference = make_bursts(120, period=2)
    estimate = reference.copy()
    estimate[len(estimate) // 2 :] = 0
    # Half is perfect (4.64) and half is silent, which must count.
    assert compute_scores(reference, estimate, ["pesq"])["pesq"] == pytest.approx(
        (4.64 + 1) / 2, abs=0.01
    )


def test_reference_is_prepared_once(monkeypatch):
    calls = []
    run = perceptual._compute_pesq
    monkeypatch.setattr(perceptual, "_compute_pesq", lambda *pair: calls.append(pair) or run(*pair))
    monkeypatch.setattr(perceptual, "_has_speech_by_digest", {})
    for _ in range(3):
        Scorer(SPEECH, MIXTURE).score_estimate(ESTIMATE, ["pesq"])
    assert len(calls) == 1 + 3


def test_unequal_lengths_are_an_error():
    with pytest.raises(ValueError, match="shape"):
        compute_scores(SPEECH, ESTIMATE[:-1])


def test_registry_has_what_reports_need():
    assert {name for name, metric in METRICS.items() if metric.cheap} == {
        "si_snr",
        "si_snri",
        "si_sdr",
    }
    assert {field.name for field in dataclasses.fields(results.Metric)} <= {
        field.name for field in dataclasses.fields(METRICS["pesq"])
    }


def test_importing_the_registry_loads_no_heavy_package():
    code = "import sys, avsweep.trainables.metrics.registry; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "pesq", "pystoi", "torch", "onnxruntime", "transformers"} & set(loaded)


def test_narrow_band_pesq_has_the_published_value_on_both_scales(shared):
    names = "speech.wav", "speech_bab_0dB.wav"
    clean, noisy = (soundfile.read(shared / "data/pesq" / name)[0] for name in names)
    scores = Scorer(clean, None).score_estimate(noisy, ["pesq", "pesq_nb", "pesq_nb_raw"])
    assert list(scores.values()) == pytest.approx([1.0832, 1.6072, 1.969], abs=1e-3)
    assert len({METRICS[name].label for name in scores} - {"PESQ"}) == 3


def test_stoi_memory_is_bounded_for_long_clips():
    reference, peaks, scores = make_bursts(120), [], []
    for repeat_count in (1, 5):
        signals = [
            np.tile(x, repeat_count) for x in (reference, reference + make_noise(len(reference)))
        ]
        tracemalloc.start()
        scores.append(Scorer(signals[0], None).score_estimate(signals[1], ["stoi"])["stoi"])
        peaks.append(tracemalloc.get_traced_memory()[1] - 5 * signals[0].nbytes)
        tracemalloc.stop()
    assert scores[1] == pytest.approx(scores[0], abs=1e-6)
    assert peaks[1] < 1.5 * peaks[0]
