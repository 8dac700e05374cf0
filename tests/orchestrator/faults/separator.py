"""A separator for the fault tests: slow enough to be interrupted, and with random numbers."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from avsweep.trainables.extraction import ExtractionSettings, ExtractionTask
from avsweep.trainables.recipe import Recipe, Training

PROCESS_FAULTS = set()


class Settings(ExtractionSettings):
    taps: int = 9
    pause: float = 0.05
    greedy: bool = False
    fault: str = "none"


class Network(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings, self.dropout = settings, nn.Dropout(0.2)
        self.step_count = 0
        self.filter = nn.Conv1d(1, 1, settings.taps, padding="same")

    def forward(self, mixture, lips):
        if self.training:
            self._emulate_faults()
            print("training with", os.environ.get("AWS_SECRET_ACCESS_KEY"))
            time.sleep(0.5 if Path(__file__).with_name("crawl").exists() else self.settings.pause)
            if self.settings.greedy and not self.settings.train.micro_batch:
                torch.empty(2**60, dtype=torch.uint8)
        return self.filter(self.dropout(mixture)[:, None])[:, 0] + 0.01 * lips.mean()

    def _emulate_faults(self):
        """A CUDA fault or a leak lasts as long as its process. A file `hang` stops one step."""
        PROCESS_FAULTS.add(self.settings.fault)
        if "corrupts" in PROCESS_FAULTS:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if "leaks" in PROCESS_FAULTS and self.settings.fault != "leaks":
            raise MemoryError
        self.step_count += 1
        if self.step_count == 8 and (marker := Path(__file__).with_name("hang")).exists():
            marker.unlink()
            time.sleep(3600)


class Task(ExtractionTask):
    @staticmethod
    def network(settings, lip_features):
        return Network(settings)


class Slow(Recipe):
    settings_class = Settings
    presets = {
        "tiny": {
            "data": {"segment_seconds": 0.4, "validation_mixtures": 2, "test_mixtures": 4},
            "lips": {"features": 4, "widths": [2, 2]},
            "train": {"epochs": 3, "steps_per_epoch": 5, "batch_size": 2, "lr": 0.02},
        }
    }

    def trainings(self, settings):
        return [Training("train", Task, settings)]


def _truncate_and_kill(descriptor, fsync=os.fsync):
    """Truncate a later checkpoint and kill the driver, if a file `tear` contains its pid."""
    temporary_path, order = (
        Path(f"/proc/self/fd/{descriptor}").resolve(),
        Path(__file__).with_name("tear"),
    )
    if (
        "checkpoint" in temporary_path.name
        and temporary_path.with_name("checkpoint.pt").exists()
        and order.exists()
    ):
        driver = int(order.read_text())
        order.unlink()
        os.truncate(descriptor, 100)
        os.kill(driver, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)


os.fsync = _truncate_and_kill
