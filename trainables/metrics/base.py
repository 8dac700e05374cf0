"""The definition of a metric, and of its inputs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from .metric_models import MetricModelContext, MetricModelProvider

Need = Literal["reference", "mixture", "text", "enrolment"]


@dataclass
class Enrolment:
    """A speaker's clean clips, with their embeddings cached across targets."""

    clips: Callable[[], Iterable[np.ndarray]]
    embeddings: list[np.ndarray] | None = None


@dataclass(frozen=True)
class Target:
    """The known data of the speaker to extract. A signal is (time,), finite and not silent."""

    reference: np.ndarray | None = None
    mixture: np.ndarray | None = None
    text: str | None = None
    enrolment: Enrolment | None = None
    metric_models: MetricModelContext = field(default_factory=MetricModelContext)

    @property
    def unit_reference(self) -> np.ndarray:
        assert self.reference is not None
        return normalize_peak(self.reference)


class Measure(Protocol):
    """Scores estimates of one target, which has all inputs that the metric needs."""

    scorable: bool

    def __call__(self, estimate: np.ndarray) -> float | Mapping[str, float] | None:
        """Return the score, several scores by metric name, or None if this clip has none."""
        ...


MeasureFactory = Callable[[Target], Measure]


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str
    label: str
    unit: str = ""
    higher_is_better: bool = True
    decimals: int = 2
    definition: str
    model: str = ""  # the name of a learned metric's model, where no setting chooses it
    cheap: bool = False  # computed after every epoch

    measure: MeasureFactory
    needs: tuple[Need, ...] = ("reference",)
    model_provider: MetricModelProvider | None = None
    is_level_sensitive: bool = False  # otherwise each estimate is normalized to a peak of one
    is_improvement: bool = False

    floor: float | None
    """The score of a silent or non-finite estimate. Where higher is better, none is lower."""


def normalize_peak(signal: np.ndarray) -> np.ndarray:
    return signal / np.abs(signal).max()
