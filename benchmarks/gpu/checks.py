"""The checks of gpu_acceptance.py. Each returns a summary, or raises."""

import argparse
import os
import re
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import soundfile
import torch
from recordings import write_recording

from .options import get_data_settings
from .studies import Study, assert_condition, run_command, start_command

_ROOT = Path(__file__).resolve().parents[2]
_EPOCH_MESSAGE = "validation SI-SNRi"
_MIN_AGREEMENT_DB = 30


@dataclass(frozen=True)
class Context:
    options: argparse.Namespace
    directory: Path  # shared by all checks
    log_path: Path

    @property
    def on_gpu(self) -> bool:
        return self.options.device == "cuda"

    def create_study(self, recipe: str, settings: dict[str, Any]) -> Study:
        defaults = {"recipe": recipe, "preset": "small" if self.on_gpu else "tiny"}
        defaults |= {} if self.on_gpu else {"resources.gpus_per_worker": 0}
        settings = defaults | get_data_settings(self.options, recipe) | settings
        return Study(self.directory / self.log_path.stem, self.log_path, settings)


def check_gpu_tests(context: Context) -> str:
    """Only files with such tests are collected, since others import development tools."""
    files = [path for path in _ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    if context.on_gpu:
        return _run_tests(context, "-m", "gpu", "-k", "not nccl", *sorted(files))
    return _run_tests(context, "-m", "not gpu", "tests/trainables/training/test_gradient_check.py")


def check_gaanet_study(context: Context) -> str:
    settings = {
        "search": {"trials": 2, "space": {"train.lr": {"low": 2e-3, "high": 4e-3}}},
        "ablations.tokens.vary": {"model.gga": [False, True]},
        "evaluate.metrics": ["si_snri", "sdri", "pesq", "stoi"] if context.on_gpu else ["si_snri"],
    }
    study = context.create_study("gaanet", settings)
    score = _run_and_inspect(context, study, "tokens", "si_snri").min()
    assert_condition(
        score > 0.5 or not context.on_gpu, f"the test SI-SNRi is {score:.2f} dB, not over 0.5"
    )
    return f"test SI-SNRi from {score:.2f} dB; a second run trains nothing"


def check_cfavss_study(context: Context) -> str:
    space = {"refine.loss.pesq": {"low": 0.01, "high": 0.1}, "fusion.alpha": [0.2, 0.5]}
    settings = {"search": {"trials": 2, "objective": "si_sdr", "space": space}}
    if context.on_gpu:
        settings |= {"coarse.train.epochs": 3, "refine.train.epochs": 2}
    study = context.create_study("cfavss", settings)
    score = _run_and_inspect(context, study, "baseline", "si_sdr").min()
    refiners = [stage for stage, _ in study.read_trainings() if stage["kind"] == "refine"]
    assert_condition(refiners, "no refiner was trained")
    assert_condition(
        all(stage["settings"]["loss"]["pesq"] for stage in refiners), "the PESQ loss was off"
    )
    return f"{len(refiners)} refiners with the PESQ loss; test SI-SDR {score:.2f} dB"


def check_faults(context: Context) -> str:
    """Two trials share a device. A worker is killed, then the driver, and the study resumes."""
    settings = {
        "search": {"trials": 2, "space": {"train.lr": {"low": 2e-3, "high": 4e-3}}},
        "train": {"epochs": 12, "steps_per_epoch": 12, "warmup_steps": 10},
        "data.validation_mixtures": 4,
        "data.test_mixtures": 4,
        "evaluate.metrics": ["si_snri"],
        "resources": {"parallel": 2, "gpus_per_worker": 0.5 if context.on_gpu else 0},
    }
    study = context.create_study("gaanet", settings)
    with start_command(study.run_arguments, study.log_path) as driver:
        study.wait_for_log(driver, _EPOCH_MESSAGE)
        assert_condition(
            _kill_workers(driver.pid), "no Ray Train worker was found among the processes"
        )
        study.wait_for_log(driver, "resuming from its last checkpoint")
        study.wait_for_log(driver, _EPOCH_MESSAGE, study.count_in_log(_EPOCH_MESSAGE) + 2)
        driver.kill()
        assert_condition(
            driver.wait() == -signal.SIGKILL, "the study ended before the driver was killed"
        )
    output = study.run()
    layout = "2 at a time, each on 1 worker" + (" with 0.5 GPUs" if context.on_gpu else "")
    assert_condition(layout in output, f"the output lacks {layout!r}")
    for _, history in study.read_trainings():
        epochs = [row["epoch"] for row in history]
        assert_condition(
            epochs == list(range(1, len(epochs) + 1)), f"a history has the epochs {epochs}"
        )
    first_epochs = re.findall(r"(?m)^(.*): epoch 1/", study.log_path.read_text())
    assert_condition(
        len(first_epochs) == len(set(first_epochs)), "a training restarted from epoch 1"
    )
    assert_condition(
        np.isfinite(study.read_table("baseline")["si_snri"]).all(), "a score is not finite"
    )
    return f"{layout}; resumed after both kills"


def check_collectives(context: Context) -> str:
    """NCCL needs a GPU for each rank. With one GPU, the group has one rank."""
    summaries = []
    if context.on_gpu:
        _run_tests(context, "-k", "nccl", "tests/trainables/training/test_cuda_graph.py")
        summaries.append(f"NCCL gradients in a group of {min(2, torch.cuda.device_count())}")
    if not context.on_gpu or torch.cuda.device_count() > 1:
        study = context.create_study("gaanet", {"resources.workers": 2})
        assert_condition("each on 2 workers" in study.run(), "the study did not run on 2 workers")
        summaries.append("a study on 2 workers")
    return "; ".join(summaries)


def check_separate(context: Context) -> str:
    """The model of `check_gaanet_study` gives the same voice on the device as on the CPU."""
    seconds = 150 if context.on_gpu else 2  # long enough for a GPU to use Triton
    write_recording(context.directory, seconds, None)
    inputs = [context.directory / f"{seconds}.{suffix}" for suffix in ("wav", "mp4")]
    voices = []
    for index, device in enumerate(["cpu", context.options.device]):
        output_directory = context.directory / f"voices{index}"
        options = "--out", output_directory, "--dir", context.directory / "gaanet_study" / "work"
        arguments = ["avsweep.orchestrator", "separate", "study", *inputs, "--device", device]
        run_command([*arguments, *options], context.log_path)
        (path,) = output_directory.glob("*.wav")
        voices.append(soundfile.read(path)[0])
    expected, actual = voices
    error_energy = np.square(actual - expected).sum() + 1e-12
    agreement = 10 * np.log10(np.square(expected).sum() / error_energy)
    assert_condition(agreement > _MIN_AGREEMENT_DB, f"the voices agree to only {agreement:.0f} dB")
    return f"{seconds} s; agrees with the CPU to {agreement:.0f} dB"


def _run_tests(context: Context, *arguments: object) -> str:
    # Beside the other checks, torch's CPU threads would mostly wait for each other.
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    command = ["pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *arguments]
    summary = run_command(command, context.log_path, cwd=_ROOT, env=environment).splitlines()[-1]
    assert_condition("skipped" not in summary, summary)
    return summary.strip("= ").partition(",")[0]


def _run_and_inspect(context: Context, study: Study, table: str, metric: str) -> np.ndarray:
    output = study.run()
    if fallback := re.search(r".*runs? slower.*", output):
        assert_condition(False, fallback[0])
    hardware = torch.cuda.get_device_name() if context.on_gpu else "CPU core"
    report = (study.report_directory / "report.html").read_text("utf-8")
    assert_condition(hardware in report, f"the report does not name {hardware}")
    scores = study.read_table(table)[metric].to_numpy()
    assert_condition(np.isfinite(scores).all(), f"{metric} is not finite: {scores}")
    assert_condition("nothing is left to train" in study.run(), "a second run had work left")
    return scores


def _kill_workers(driver_id: int) -> int:
    count = 0
    for process in psutil.Process(driver_id).children(recursive=True):
        with suppress(psutil.Error):
            if "ray::RayTrainWorker" in " ".join(process.cmdline()):
                process.kill()
                count += 1
    return count
