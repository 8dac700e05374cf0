import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly, sawtooth
from typer.testing import CliRunner

from avsweep.orchestrator.cli import app
from avsweep.search_spaces.errors import BadInput

AVSWEEP = Path(sys.executable).with_name("avsweep")
TIME = np.arange(24000) / 16000
SPEECH = 0.2 * sawtooth(2 * np.pi * (130 * TIME + 3 * np.sin(5 * TIME))) * (TIME % 0.8 < 0.5)
SPEECH = resample_poly(resample_poly(SPEECH, 1, 2), 2, 1)
HUM = 0.02 * np.sin(2 * np.pi * 333 * TIME)


@pytest.fixture(autouse=True)
def current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def save_audio(name, signal, rate=16000, subtype=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, signal, rate, subtype)
    return name


def run_score_command(**options):
    arguments = [f"--{k}" if v is True else f"--{k}={v}" for k, v in options.items()]
    return CliRunner().invoke(app, ["score", *arguments], catch_exceptions=False).stdout


def get_scores(**options):
    return json.loads(run_score_command(**options, json=True), parse_constant=pytest.fail)


def test_scores_match_published_values_without_torch(shared):
    files = [shared / f"data/pesq/speech{x}.wav" for x in ("", "_bab_0dB")]
    command = [AVSWEEP, "score", "--reference", files[0], "--estimate", files[1], "--json"]
    ran = subprocess.run([sys.executable, "-X", "importtime", *command], capture_output=True)
    scores = json.loads(ran.stdout)
    assert list(scores) == ["si_snr", "si_sdr", "sdr", "pesq", "stoi", "estoi"]
    assert [scores["pesq"], scores["stoi"]] == pytest.approx([1.0832337, 0.6739177], abs=1e-6)
    imported = {line.split()[-1] for line in ran.stderr.decode().splitlines()}
    assert "pesq" in imported
    assert not {"torch", "ray", "mlflow", "pandas"} & imported


def test_mixture_adds_the_improvements():
    files = {"reference": SPEECH, "estimate": SPEECH + HUM, "mixture": SPEECH + 10 * HUM}
    scores = get_scores(
        **{role: save_audio(f"{role}.wav", signal) for role, signal in files.items()}
    )
    assert [scores["si_snri"], scores["sdri"]] == pytest.approx([20, 20], abs=1.5)


def test_file_formats_give_same_scores():
    pair = {"reference": save_audio("r.wav", SPEECH), "metrics": "si_snr, stoi"}
    expected = get_scores(**pair, estimate=save_audio("e.wav", SPEECH + HUM))
    stereo = resample_poly(np.stack([SPEECH, SPEECH + 2 * HUM], 1), 441, 160)
    for estimate in (
        save_audio("立体声 1.WAV", stereo, 44100, "PCM_24"),
        save_audio("loud.wav", 500 * (SPEECH + HUM), subtype="FLOAT"),
        save_audio("longer.flac", np.pad(SPEECH + HUM, (0, 640))),
    ):
        assert get_scores(**pair, estimate=estimate) == pytest.approx(expected, abs=0.02)


def test_unscorable_clips_are_counted_and_silence_is_kept():
    for number in range(10):
        reference = {0: 0 * SPEECH, 1: SPEECH[:3200]}.get(number, SPEECH)
        save_audio(f"r/说话 {number % 2}/{number}.flac", reference)
        estimate = (number != 2) * (SPEECH + HUM)[: len(reference)]
        save_audio(f"e/说话 {number % 2}/{number}.WAV", estimate)
    for extra_file in ("e/.DS_Store", "e/._1.wav", "r/notes.txt"):
        Path(extra_file).write_text("no audio")
    directories = {"reference": "r", "estimate": "e", "metrics": "si_snr,pesq,stoi", "jobs": 1}
    result = get_scores(**directories)
    files = result["files"]
    assert result["missing"] == {"si_snr": 1, "pesq": 2, "stoi": 2}
    assert files["说话 0/0"] == {"si_snr": None, "pesq": None, "stoi": None}
    assert files["说话 0/2"] == {"si_snr": -50, "pesq": 1, "stoi": 0}
    assert result["means"]["pesq"] == pytest.approx((1 + 7 * files["说话 1/3"]["pesq"]) / 8)
    assert "(1 without a score)" in run_score_command(**directories | {"metrics": "si_snr"})


def test_submission_is_scored_against_the_challenges_tree():
    save_audio("dev/007/mix.wav", SPEECH + HUM)
    for talker, source in {"s1": SPEECH, "s2": HUM}.items():
        save_audio(f"dev/007/{talker}.wav", source)
        save_audio(f"out/007/{talker}.wav", SPEECH + HUM)
    result = get_scores(reference="dev", mixture="dev", estimate="out", metrics="si_snri")
    assert result["files"] == {"007/s1": {"si_snri": 0}, "007/s2": {"si_snri": 0}}


def test_all_errors_of_two_directories_are_listed():
    for name in ("r/good", "e/good", "r/only r", "e/only e", "r/short", "r/broken", "r/empty"):
        save_audio(f"{name}.wav", SPEECH)
    save_audio("e/short.wav", SPEECH[:16000])
    save_audio("e/empty.wav", SPEECH[:0])
    Path("e/broken.wav").write_text("no audio")
    with pytest.raises(BadInput) as raised:
        get_scores(reference="r", estimate="e")
    faults = str(raised.value).splitlines()
    assert faults[:2] == ["e/only e.wav has no reference in r", "r/only r.wav has no estimate in e"]
    assert faults[2].startswith("e/broken.wav cannot be read as audio")
    assert faults[3] == "e/empty.wav contains no samples"
    assert faults[4].endswith("e/short.wav is 1.000 s, r/short.wav is 1.500 s")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metrics": "pesq,cer"}, "pesq needs --reference\ncer needs --text"),
        ({"metrics": "sdri", "reference": "e.wav"}, "sdri needs --mixture"),
        ({"metrics": "spk_sim", "reference": "e.wav"}, "--speaker-model"),
        ({"metrics": "pesk"}, "did you mean 'pesq'"),
        ({"reference": "absent.wav"}, "absent.wav does not exist"),
        ({"reference": "."}, "files or directories"),
        ({"reference": "nan.wav"}, "nan.wav: .* not finite"),
    ],
)
def test_invalid_arguments_are_rejected(options, cause):
    save_audio("nan.wav", np.nan * SPEECH, subtype="FLOAT")
    with pytest.raises(BadInput, match=cause):
        get_scores(estimate=save_audio("e.wav", SPEECH), **options)


def test_user_metric_runs_in_parallel_without_reference():
    Path("mine.py").write_text(
        "print('loading')\ndef peak(estimate, text):\n"
        "    print('noise')\n    return abs(estimate).max() + len(text)"
    )
    for name, gain in {"a": 0.25, "b": 0.5}.items():
        save_audio(f"e/{name}.wav", gain * np.sign(HUM))
        Path(f"e/{name}.txt").write_text("你好", "utf-8-sig")
    options = ["--estimate=e", "--text=e", "--metrics=mine:peak", "--jobs=2", "--json"]
    scores = json.loads(subprocess.check_output([AVSWEEP, "score", *options]))
    assert scores["files"] == {"a": {"mine:peak": 2.25}, "b": {"mine:peak": 2.5}}


@pytest.mark.slow
def test_without_a_reference_a_file_gets_dnsmos_at_its_own_level(shared):
    path = shared / "data/pesq/speech.wav"
    scores = get_scores(estimate=path)
    from speechmos.dnsmos import run

    theirs = run(str(path), 16000)
    expected = {f"dnsmos_{part}": theirs[f"{part}_mos"] for part in ("ovrl", "sig", "bak", "p808")}
    assert scores == pytest.approx(expected, abs=1e-4)
