"""DNSMOS: listeners' ratings, as Microsoft's models predict them without a reference."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from ...models.constants import SAMPLE_RATE
from .base import Metric, Target
from .metric_models import MetricModelSettings, create_onnx_session, import_extra

_RATINGS = {
    "ovrl": ("OVRL", "overall quality (ITU-T P.835)"),
    "sig": ("SIG", "speech quality (ITU-T P.835)"),
    "bak": ("BAK", "background quality (ITU-T P.835)"),
    "p808": ("P.808", "overall quality (ITU-T P.808)"),
}


class Dnsmos:
    scorable = True

    def __init__(self, target: Target) -> None:
        self._predict = _load_predictor(target.metric_models.threads)

    def __call__(self, estimate: np.ndarray) -> dict[str, float]:
        normalized = estimate / max(1, np.abs(estimate).max())
        ratings = self._predict(normalized, SAMPLE_RATE, is_personalized_MOS=False)
        return {f"dnsmos_{part}": float(ratings[f"{part}_mos"]) for part in _RATINGS}


@functools.cache
def _load_predictor(threads: int) -> Any:
    package = import_extra("speechmos.dnsmos", "dnsmos")
    directory = Path(package.__file__).with_name("dnsmos_models")
    # Its constructor would start a thread for every core of the machine, in every worker.
    predictor = object.__new__(package.DNSMOS)
    predictor.onnx_sess = create_onnx_session(directory / "sig_bak_ovr.onnx", threads, "dnsmos")
    predictor.p808_onnx_sess = create_onnx_session(directory / "model_v8.onnx", threads, "dnsmos")
    return predictor


class _DnsmosProvider:
    def check(self, settings: MetricModelSettings) -> None:
        _load_predictor(1)

    def is_configured(self, settings: MetricModelSettings) -> bool:
        return importlib.util.find_spec("speechmos") is not None

    def get_identity(self, settings: MetricModelSettings) -> dict[str, Any]:
        return {}

    def describe_model(self, settings: MetricModelSettings) -> str:
        from importlib.metadata import version

        return f"Microsoft's DNSMOS models, not personalised, in speechmos {version('speechmos')}"


DNSMOS = [
    Metric(
        name=f"dnsmos_{part}",
        label=f"DNSMOS {label}",
        definition=f"Predicted rating of {rated}, from 1 to 5, at the estimate's level in the"
        " mixture.",
        measure=Dnsmos,
        needs=(),
        model_provider=_DnsmosProvider(),
        is_level_sensitive=True,
        floor=1.0,
    )
    for part, (label, rated) in _RATINGS.items()
]
