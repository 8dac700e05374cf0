"""The built-in metrics, the lookup by name, and the scoring rules that all metrics share."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ...search_spaces.errors import BadInput
from ...search_spaces.validation import format_unknown_name
from .base import Measure, MeasureFactory, Metric, Target, normalize_peak
from .cer import CER
from .dnsmos import DNSMOS
from .own import is_user_metric, load_user_metric
from .perceptual import PESQ_FLOOR, RAW_PESQ_FLOOR, Estoi, NarrowBandPesq, Pesq, Stoi
from .sdr import FLOOR_DB, Sdr, SiSdr, SiSnr
from .speaker_similarity import SPEAKER_SIMILARITY

# An estimate that is uncorrelated with the mixture must not be scaled to silence.
_MIN_MIXTURE_FRACTION = 0.1

_ResultCache = dict[Measure, float | Mapping[str, float] | None]


def _make_improvement_metric(metric: Metric) -> Metric:
    return replace(
        metric,
        name=f"{metric.name}i",
        label=f"{metric.label}i",
        definition=f"{metric.definition} The improvement over the mixture.",
        needs=(*metric.needs, "mixture"),
        is_improvement=True,
    )


_SI_SNR = Metric(
    name="si_snr",
    label="SI-SNR",
    unit="dB",
    definition="Scale-invariant signal-to-noise ratio, with means removed.",
    cheap=True,
    measure=SiSnr,
    floor=FLOOR_DB,
)
_SI_SDR = Metric(
    name="si_sdr",
    label="SI-SDR",
    unit="dB",
    definition="Scale-invariant signal-to-distortion ratio, with means kept.",
    cheap=True,
    measure=SiSdr,
    floor=FLOOR_DB,
)
_SDR = Metric(
    name="sdr",
    label="SDR",
    unit="dB",
    definition="BSS-eval signal-to-distortion ratio, with a 512-tap filter.",
    measure=Sdr,
    floor=FLOOR_DB,
)
_PESQ = Metric(
    name="pesq",
    label="PESQ-WB",
    definition="Wide-band perceptual evaluation of speech quality (ITU-T P.862.2), at 16 kHz.",
    measure=Pesq,
    floor=PESQ_FLOOR,
)
_PESQ_NB = Metric(
    name="pesq_nb",
    label="PESQ-NB",
    definition="Narrow-band PESQ as MOS-LQO (ITU-T P.862.1), at 16 kHz.",
    measure=NarrowBandPesq,
    floor=PESQ_FLOOR,
)
_PESQ_NB_RAW = Metric(
    name="pesq_nb_raw",
    label="PESQ-NB (raw)",
    definition="Narrow-band PESQ on the raw scale of ITU-T P.862, from -0.5 to 4.5, at 16 kHz.",
    measure=NarrowBandPesq,
    floor=RAW_PESQ_FLOOR,
)
_STOI = Metric(
    name="stoi",
    label="STOI",
    decimals=3,
    definition="Short-time objective intelligibility, from 0 to 1.",
    measure=Stoi,
    floor=0.0,
)
_ESTOI = Metric(
    name="estoi",
    label="ESTOI",
    decimals=3,
    definition="Extended short-time objective intelligibility, from 0 to 1.",
    measure=Estoi,
    floor=0.0,
)

BUILT_IN_METRICS = {
    metric.name: metric
    for metric in (
        *(_SI_SNR, _make_improvement_metric(_SI_SNR), _SI_SDR),
        *(_SDR, _make_improvement_metric(_SDR)),
        *(_PESQ, _PESQ_NB, _PESQ_NB_RAW, _STOI, _ESTOI),
        *(*DNSMOS, CER, SPEAKER_SIMILARITY),
    )
}


class _MetricRegistry(Mapping[str, Metric]):
    """Iterates over the built-in metrics.

    Looking up a user-defined one imports it, or raises BadInput.
    """

    def __getitem__(self, name: str) -> Metric:
        return load_user_metric(name) if is_user_metric(name) else BUILT_IN_METRICS[name]

    def __iter__(self) -> Iterator[str]:
        return iter(BUILT_IN_METRICS)

    def __len__(self) -> int:
        return len(BUILT_IN_METRICS)


METRICS: Mapping[str, Metric] = _MetricRegistry()


def validate_metric_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in METRICS:
            hint = "; write a user-defined one as module:function" if "." in name else ""
            raise BadInput(format_unknown_name("metric", name, METRICS) + hint)


class Scorer:
    """Scores estimates of one target. All signals are (time,) at 16 kHz, and equally long.

    A built-in score is NaN exactly when the target lacks an input of the metric, so a bad estimate
    cannot raise a mean by being omitted from it.

    A scale-invariant loss leaves an estimate's level arbitrary. A level-sensitive metric therefore
    gets the estimate at its level in the mixture, unless `keep_level` is set.
    """

    def __init__(
        self,
        reference: np.ndarray | None,
        mixture: np.ndarray | None,
        target: Target | None = None,
        keep_level: bool = False,
    ) -> None:
        self.signals = reference, mixture
        self._shapes = {signal.shape for signal in self.signals if signal is not None}
        self._target = replace(
            target or Target(),
            reference=_to_valid_signal(reference),
            mixture=_to_valid_signal(mixture),
        )
        self._keep_level = keep_level
        self._measures: dict[MeasureFactory, Measure | None] = {}
        self._mixture_results: _ResultCache = {}

    def score_estimate(self, estimate: np.ndarray, names: Iterable[str]) -> dict[str, float]:
        if shapes := self._shapes - {estimate.shape}:
            raise ValueError(f"expected a signal of shape {shapes.pop()}, got {estimate.shape}")
        signal = _to_valid_signal(estimate)
        results: _ResultCache = {}
        scores = {}
        for name in names:
            metric = METRICS[name]
            measure = self._get_measure(metric)
            if measure is None:
                scores[name] = math.nan
            elif signal is not None:
                scores[name] = self._compute_score(metric, measure, signal, results)
            elif metric.floor is not None:
                scores[name] = metric.floor
            else:
                scores[name] = _to_score(metric, measure(np.zeros(len(estimate))))
        return scores

    def _get_measure(self, metric: Metric) -> Measure | None:
        if any(getattr(self._target, need) is None for need in metric.needs):
            return None
        if metric.measure not in self._measures:
            measure = metric.measure(self._target)
            self._measures[metric.measure] = measure if measure.scorable else None
        return self._measures[metric.measure]

    def _compute_score(
        self, metric: Metric, measure: Measure, signal: np.ndarray, results: _ResultCache
    ) -> float:
        def compute_cached(signal: np.ndarray, results: _ResultCache) -> float:
            if measure not in results:
                scaled = (
                    self._match_mixture_level(signal)
                    if metric.is_level_sensitive
                    else normalize_peak(signal)
                )
                results[measure] = measure(scaled)
            return _to_score(metric, results[measure])

        value, mixture = compute_cached(signal, results), self._target.mixture
        if metric.is_improvement and mixture is not None:
            return _to_score(metric, value - compute_cached(mixture, self._mixture_results))
        return value

    def _match_mixture_level(self, signal: np.ndarray) -> np.ndarray:
        mixture = self._target.mixture
        if self._keep_level or mixture is None:
            return signal
        direction = signal / np.sqrt(np.square(signal).sum())
        gain = (mixture * direction).sum()
        min_gain = _MIN_MIXTURE_FRACTION * np.sqrt(np.square(mixture).sum())
        return direction * math.copysign(max(abs(gain), min_gain), gain)


def _to_valid_signal(signal: np.ndarray | None) -> np.ndarray | None:
    """Return `signal` as float64, or None if it is silent or not finite."""
    if signal is None or not signal.size or not np.isfinite(signal).all():
        return None
    return signal.astype(np.float64) if signal.min() < signal.max() else None


def _to_score(metric: Metric, result: float | Mapping[str, float] | None) -> float:
    if result is None:
        return math.nan
    value = result[metric.name] if isinstance(result, Mapping) else result
    if not math.isfinite(value):
        return math.nan if metric.floor is None else metric.floor
    if metric.floor is not None and metric.higher_is_better:
        return max(value, metric.floor)
    return value
