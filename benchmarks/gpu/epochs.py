"""Whole epochs and studies through `avsweep run`. Each row maps a case to its figures."""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from scipy import stats

from avsweep.models.lips.resnet import LipResNet

from .options import get_data_settings
from .steps import Cases
from .studies import Study, assert_condition, start_command

_UTILIZATION_COMMAND = [
    *("nvidia-smi", "--id=0", "--loop-ms=100"),
    *("--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"),
]
_EPOCH_STEPS = 100
_VALIDATION_MIXTURES_PER_STEP = 6  # as in LRS2-2Mix: 5,000 to 833 steps of 24 clips


def measure_epoch(options: argparse.Namespace) -> Cases:
    """The second epoch of GAANet `published` in bf16, from the end of the first to its own.

    That covers data loading, a ResNet-18 with random weights, validation and the checkpoint.
    """
    on_gpu = options.device == "cuda"
    step_count = _EPOCH_STEPS if on_gpu else 1
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        torch.save(LipResNet().state_dict(), directory / "resnet.pt")
        settings = get_data_settings(options, "gaanet") | {
            "recipe": "gaanet",
            "preset": "published" if on_gpu else "tiny",
            "lips.weights": str(directory / "resnet.pt"),
            "train": {"epochs": 2, "steps_per_epoch": step_count, "precision": "bf16"},
            "data.validation_mixtures": step_count * _VALIDATION_MIXTURES_PER_STEP,
        }
        study = Study(directory / "study", directory / "run.log", settings)
        with start_command(study.run_arguments, study.log_path) as driver:
            study.wait_for_log(driver, "epoch 1/2")
            started, sampler = time.monotonic(), None
            if on_gpu:
                sampler = subprocess.Popen(_UTILIZATION_COMMAND, stdout=subprocess.PIPE, text=True)
            try:
                study.wait_for_log(driver, "epoch 2/2")
            finally:
                if sampler:
                    sampler.terminate()
            result: dict[str, Any] = {"epoch_s": time.monotonic() - started}
        if sampler:
            utilization = list(map(float, sampler.communicate()[0].split()))
            result["idle_percent"] = 100 - statistics.mean(utilization)
            if options.profile:
                result["profile"] = [" ".join(f"{value:g}" for value in utilization)]
        assert_condition("slower" not in study.log_path.read_text(), study.log_path.read_text())
    yield "ours", result


def measure_sharing(options: argparse.Namespace) -> Cases:
    """12 `small` trainings with test scores: fp32 and bf16 on 6 paired seeds.

    `study_s` is the whole command. `workers_s` leaves out the start of Ray and the report: it runs
    from the start of the first training to the end of the last stage.
    """
    on_gpu = options.device == "cuda"
    settings = get_data_settings(options, "gaanet") | {
        "recipe": "gaanet",
        "preset": "small" if on_gpu else "tiny",
        "ablations.precision.vary": {"train.precision": ["fp32", "bf16"]},
        "seeds": 6 if on_gpu else 2,
    }
    for case, resources in (("shared", {}), ("one at a time", {"resources.parallel": 1})):
        with tempfile.TemporaryDirectory() as name:
            study = Study(Path(name, "study"), Path(name, "run.log"), settings | resources)
            started = time.monotonic()
            output = study.run()
            result: dict[str, Any] = {"study_s": time.monotonic() - started}
            assert_condition("slower" not in output, output)
            files = list(study.work_directory.glob("_store/*/*/*.json"))
            times = [path.stat().st_mtime for path in files]
            result["workers_s"] = max(times) - min(times)
            if options.profile:
                histories = [history for _, history in study.read_trainings()]
                result["profile"] = [" ".join(f"{r['seconds']:.1f}" for r in h) for h in histories]
            yield case, result | _compare_precisions(study)


def _compare_precisions(study: Study) -> dict[str, float]:
    """Return the mean best validation SI-SNRi in dB, and bf16's difference with its interval."""
    scores = defaultdict(dict)
    for stage, history in study.read_trainings():
        best = min(history, key=lambda row: row["loss"])
        scores[stage["settings"]["train"]["precision"]][stage["seed"]] = best["si_snri"]
    differences = [scores["bf16"][seed] - score for seed, score in scores["fp32"].items()]
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    return {
        "fp32_db": statistics.mean(scores["fp32"].values()),
        "bf16_minus_fp32_db": statistics.mean(differences),
        "low_db": low,
        "high_db": high,
    }
