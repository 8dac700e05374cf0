import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from model_files import WHISPER, write_embedder
from torchaudio.compliance.kaldi import fbank

from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.evaluation.settings import EvaluateSettings
from avsweep.trainables.metrics import cer, dnsmos
from avsweep.trainables.metrics.base import Enrolment, Target
from avsweep.trainables.metrics.metric_models import MetricModelContext, MetricModelSettings
from avsweep.trainables.metrics.registry import Scorer

DNSMOS = [f"dnsmos_{part}" for part in ("ovrl", "sig", "bak", "p808")]
SPLITS = ("train", "validation", "test")
NOISE = np.random.default_rng(0).normal(0, 0.1, (3, 16000))


def describe_data(referenced=SPLITS, transcribed=SPLITS):
    containing = {"referenced": referenced, "transcribed": transcribed}
    return {key: {split: split in splits for split in SPLITS} for key, splits in containing.items()}


@pytest.fixture
def speech(shared):
    return [soundfile.read(shared / f"data/pesq/speech{x}.wav")[0] for x in ("", "_bab_0dB")]


@pytest.mark.slow
def test_dnsmos_matches_reference_at_any_level(speech):
    from speechmos.dnsmos import run

    clean, noisy = speech
    theirs = run(noisy, 16000)
    expected = {name: theirs[f"{name.removeprefix('dnsmos_')}_mos"] for name in DNSMOS}
    scorer = Scorer(None, noisy)
    for gain in (1e-4, -300):
        assert scorer.score_estimate(gain * noisy, DNSMOS) == pytest.approx(expected, abs=1e-3)
    loud = Scorer(None, None, keep_level=True).score_estimate(100 * clean, DNSMOS)
    assert loud["dnsmos_ovrl"] > expected["dnsmos_ovrl"] + 1
    assert scorer.score_estimate(0 * noisy, DNSMOS) == dict.fromkeys(DNSMOS, 1)
    assert Scorer(None, None).score_estimate(noisy[:0], DNSMOS) == dict.fromkeys(DNSMOS, 1)


@pytest.mark.slow
def test_dnsmos_loads_once_with_the_workers_threads():
    rater = dnsmos._load_predictor(3)
    assert dnsmos.Dnsmos(Target(metric_models=MetricModelContext(threads=3)))._predict is rater
    for session in (rater.onnx_sess, rater.p808_onnx_sess):
        assert session.get_session_options().intra_op_num_threads == 3


@pytest.mark.slow
def test_cer_runs_with_whisper(whisper, speech):
    cer._load_recogniser.cache_clear()
    clean, noisy = speech
    metric_settings = MetricModelContext(MetricModelSettings(recogniser=WHISPER, language="en"))
    known_values = Target(
        text="THE BIRCH CANOE SLID ON THE SMOOTH PLANKS", metric_models=metric_settings
    )
    scorer = Scorer(None, noisy, known_values)
    good, bad, silent = (
        scorer.score_estimate(x, ["cer"])["cer"] for x in (1e-6 * clean, noisy, 0 * clean)
    )
    assert good < 0.1 < bad
    assert silent == 1
    assert cer._load_recogniser.cache_info().misses == 1


@pytest.mark.slow
def test_local_recogniser_transcribes_beyond_thirty_seconds(whisper, speech):
    audible = cer.Recogniser(whisper, "en", "cpu")(np.pad(speech[0], (31 * 16000, 0)))
    assert "smooth" in audible


@pytest.mark.slow
def test_unusable_recognisers_are_rejected_and_run_no_code(whisper, tmp_path):
    remote, untrained, trace = tmp_path / "remote", tmp_path / "untrained", tmp_path / "ran"
    remote.mkdir()
    (remote / "own.py").write_text(f"open({str(trace)!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (remote / "config.json").write_text(json.dumps(config))
    shutil.copytree(whisper, untrained)
    config = json.loads((untrained / "config.json").read_text())
    (untrained / "config.json").write_text(json.dumps(config | {"architectures": ["WhisperModel"]}))
    for settings, cause in [
        ({"recogniser": str(remote)}, "custom code"),
        ({"recogniser": str(untrained)}, "not trained to transcribe"),
        ({"recogniser": str(tmp_path / "absent")}, "not a directory"),
        ({"recogniser": whisper, "language": "elvish"}, "Unsupported language"),
    ]:
        with pytest.raises(BadInput, match=cause):
            EvaluateSettings(**settings).check_metrics(["cer"], describe_data())
    assert not trace.exists()


@pytest.mark.parametrize(
    ("spoken_text", "audible", "expected"),
    [
        ("\ufeff今天，天气 很好。", "今天天汽很好!", 1 / 6),
        ("It's ＯＫ", "its ok.", 0),
        ("no", "no no no no", 3),
        ("…", "anything", math.nan),
    ],
)
def test_cer_counts_characters_and_is_not_capped(monkeypatch, spoken_text, audible, expected):
    monkeypatch.setattr(cer, "_load_recogniser", lambda *model: lambda signal: audible)
    scores = Scorer(None, None, Target(text=spoken_text)).score_estimate(NOISE[0], ["cer"])
    assert scores == pytest.approx({"cer": expected}, nan_ok=True)


def test_speaker_similarity_follows_its_definition(embedder):
    def compute_embedding(signal):
        samples = torch.tensor(32768 * signal, dtype=torch.float32)[None]
        banks = fbank(samples, num_mel_bins=80, window_type="hamming")
        vector = (banks - banks.mean(0)).norm(dim=0)
        return vector / vector.norm()

    hum = np.sin(np.arange(16000) / 9) * (np.arange(16000) % 4000 < 2000)
    clips, estimate, reads = [NOISE[0] + hum, NOISE[1, :9000]], NOISE[2] + 3 * hum, []
    enrolment = Enrolment(lambda: reads.append(1) or [*clips, 0 * hum])
    known_values = Target(
        enrolment=enrolment,
        metric_models=MetricModelContext(MetricModelSettings(speaker_model=embedder)),
    )
    expected = torch.cosine_similarity(
        compute_embedding(estimate), sum(map(compute_embedding, clips)), dim=0
    )
    assert expected < 0.99
    for gain, score in [(1e-9, expected.item()), (1e9, expected.item()), (0, -1)]:
        scores = Scorer(None, None, known_values).score_estimate(gain * estimate, ["spk_sim"])
        assert scores["spk_sim"] == pytest.approx(score, abs=1e-5)
    assert reads == [1]
    assert (
        Scorer(None, None, known_values).score_estimate(estimate[:50], ["spk_sim"])["spk_sim"] > -1
    )
    unrelated_process = Target(enrolment=Enrolment(list), metric_models=known_values.metric_models)
    assert math.isnan(
        Scorer(None, None, unrelated_process).score_estimate(estimate, ["spk_sim"])["spk_sim"]
    )


def test_unusable_speaker_models_are_rejected(tmp_path):
    (tmp_path / "page.onnx").write_text("<html>")
    for path, cause in [
        (None, "evaluate.speaker_model"),
        (str(tmp_path / "absent.onnx"), "absent.onnx is not a file"),
        (str(tmp_path / "page.onnx"), "page.onnx is not an ONNX model"),
        (write_embedder(tmp_path / "narrow.onnx", 40), "narrow.onnx is not an ONNX model"),
    ]:
        with pytest.raises(BadInput, match=cause):
            EvaluateSettings(speaker_model=path).check_metrics(["spk_sim"], describe_data())


def test_missing_inputs_are_rejected_per_split(embedder, monkeypatch):
    monkeypatch.setattr(cer, "_check_recogniser", lambda *model: None)
    settings = EvaluateSettings(speaker_model=embedder)
    blind = describe_data(referenced=["validation"], transcribed=["test"])
    settings.check_metrics(["si_snri", "cer"], blind)
    settings.check_metrics(["pesq", "spk_sim"], blind, "validation")
    for metrics, described, split, cause in [
        (["cer"], blind, "validation", "validation split has no transcripts"),
        (
            ["cer", "spk_sim"],
            describe_data([], []),
            "test",
            "no transcripts\nspk_sim .* no clean clips",
        ),
        (["si_snri", "pesq"], blind, "test", "test split has no references"),
        (["cer"], describe_data(referenced=["test"]), "validation", "validation loss"),
    ]:
        with pytest.raises(BadInput, match=cause):
            settings.check_metrics(metrics, described, split)


def test_missing_extras_are_reported_and_telemetry_is_off(embedder):
    code = f"""
import os, sys
sys.modules.update(dict.fromkeys(["onnxruntime", "speechmos", "transformers"]))
from avsweep.trainables.evaluation.settings import EvaluateSettings
from huggingface_hub.constants import HF_HUB_DISABLE_TELEMETRY
print(HF_HUB_DISABLE_TELEMETRY, os.environ["ORT_DISABLE_TELEMETRY"])
EvaluateSettings(speaker_model={embedder!r}).check_metrics(
    ["dnsmos_sig", "cer", "spk_sim"], {describe_data()}
)
"""
    plain = {k: v for k, v in os.environ.items() if "TELEMETRY" not in k and k != "DO_NOT_TRACK"}
    ran = subprocess.run([sys.executable, "-c", code], env=plain, capture_output=True, text=True)
    assert ran.stdout.split() == ["True", "1"]
    for extra in ("dnsmos", "cer", "speaker"):
        assert f"pip install 'avsweep[{extra}]'" in ran.stderr


def test_dependencies_contain_digests_and_no_paths(embedder, tmp_path):
    settings = EvaluateSettings(speaker_model=embedder, recogniser=WHISPER, language="zh")
    assert settings.get_dependencies(["si_snri", "pesq", "dnsmos_ovrl"], "transcripts") == {}
    assert settings.get_dependencies(["cer"], "corrected") != settings.get_dependencies(
        ["cer"], "transcripts"
    )
    assert settings.get_dependencies(["cer"]) == {"recogniser": WHISPER, "language": "zh"}

    def get_dependencies(directory):
        chosen = {"speaker_model": str(directory / "m.onnx"), "recogniser": str(directory)}
        return EvaluateSettings(**chosen).get_dependencies(["cer", "spk_sim"])

    here, existing = tmp_path / "here", tmp_path / "there"
    for directory in (here, existing):
        directory.mkdir()
        write_embedder(directory / "m.onnx")
    assert get_dependencies(here) == get_dependencies(existing)
    write_embedder(existing / "m.onnx", 400)
    assert get_dependencies(here).items() & get_dependencies(existing).items() == {
        ("language", None)
    }


def test_metric_descriptions_name_their_models(embedder):
    metrics = ["pesq", "cer", "spk_sim", "dnsmos_bak"]
    settings = EvaluateSettings(metrics=metrics, speaker_model=embedder, language="zh")
    plain, recogniser, speaker, rater = (metric["model"] for metric in settings.describe_metrics())
    assert (plain, recogniser) == ("", "openai/whisper-large-v3-turbo with the language zh")
    assert speaker.startswith("声纹 model.onnx (SHA-256 ")
    assert "speechmos" in rater
