"""Settings and loading helpers for the models of learned metrics."""

import importlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import Field

from ...models.constants import SAMPLE_RATE
from ...models.settings import Settings
from ...search_spaces.errors import BadInput
from ...search_spaces.extras import format_install_command

# Read when the libraries are imported, which a user-defined metric may do first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Shorter input can be smaller than a model's convolution kernels.
MIN_INPUT_SAMPLES = SAMPLE_RATE // 2


class MetricModelSettings(Settings):
    recogniser: str = Field(default="openai/whisper-large-v3-turbo", min_length=1)  # or a directory
    language: str | None = Field(default=None, min_length=1)  # None: detected in each clip
    speaker_model: str | None = None  # a WeSpeaker ONNX file


@dataclass(frozen=True)
class MetricModelContext:
    """The metric model settings, and the threads and device that the models use in this process."""

    settings: MetricModelSettings = field(default_factory=MetricModelSettings)
    threads: int = 1
    device: str | None = "cpu"  # of the recogniser; None selects a GPU if there is one


class MetricModelProvider(Protocol):
    """Checks, identifies and describes the model of a learned metric."""

    def check(self, settings: MetricModelSettings) -> None:
        """Raise BadInput unless the model loads and runs."""

    def is_configured(self, settings: MetricModelSettings) -> bool:
        """Return whether the user has named or installed the model."""
        ...

    def get_identity(self, settings: MetricModelSettings) -> dict[str, Any]:
        """Return the settings that the scores depend on, with digests instead of paths."""
        ...

    def describe_model(self, settings: MetricModelSettings) -> str: ...


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BadInput(
            f"{error}. This metric requires an extra: {format_install_command(extra)}"
        ) from None


def create_onnx_session(path: Path, threads: int, extra: str) -> Any:
    runtime = import_extra("onnxruntime", extra)
    runtime.disable_telemetry_events()  # in case it was imported before this module
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # Idle threads would spin on the cores that the separator needs next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # errors are raised as well
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def pad_to_min_length(signal: np.ndarray) -> np.ndarray:
    """Return `signal` as float32, zero-padded to `MIN_INPUT_SAMPLES`."""
    return np.pad(signal, (0, max(0, MIN_INPUT_SAMPLES - len(signal)))).astype(np.float32)


def make_test_signal() -> np.ndarray:
    """Return noise for checking that a model runs."""
    return np.random.default_rng(0).uniform(-0.1, 0.1, MIN_INPUT_SAMPLES)


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
