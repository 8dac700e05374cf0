"""The input of a report. Most field names are stored in the MLflow artifact `study.json`."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

State = Literal["pending", "running", "paused", "complete", "pruned", "diverged", "failed"]


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    unit: str
    higher_is_better: bool
    decimals: int
    definition: str
    model: str = ""  # the model of a learned metric


@dataclass(frozen=True)
class Run:
    """One configuration trained with one seed."""

    seed: int
    state: State
    error: str | None = None

    curves: pd.DataFrame | None = None
    """A row per epoch: `stage`, `epoch`, `train_loss`, and on validation `loss`, `si_snri`, ..."""

    validation: dict[str, float] = field(default_factory=dict)
    """The validation columns of `curves` at the best epoch of the last stage."""

    scores: pd.DataFrame | None = None
    """Test scores, a row per clip and video condition.

    `mixture` (int) and `target` (0 or 1) name the clip, alike in all runs of a study. `speaker`
    is the target's name, `talkers` lists everyone heard in the mixture, `ratio_db` is the target's
    level over the other talkers, and `condition` is "clean" or a kind of video damage. Then come a
    column per metric, NaN where the clip cannot be scored, and `si_snri` and
    `si_snri_wrong_lips` in any case. The last is NaN in damaged rows. `scene` is the mixture's name
    and `referenced` says whether it has clean sources; scores stored earlier lack both.
    """

    post_hoc: pd.DataFrame | None = None
    """Validation means at each post-hoc point tried: its keys, its metrics, `objective`."""
    further_scores: dict[str, pd.DataFrame] = field(default_factory=dict)
    """The `scores` on each test set after the first, by its name."""


@dataclass(frozen=True)
class AudioSample:
    """The input, reference and output of an arm for one test clip, mono at 16 kHz."""

    rank: Literal["median", "best", "worst"]  # by the baseline's SI-SNRi; the same for every arm
    mixture_number: int
    target: int
    speaker: str
    si_snri: float  # this arm's
    mixture: np.ndarray
    reference: np.ndarray
    estimate: np.ndarray


@dataclass(frozen=True)
class Arm:
    name: str  # "baseline" or its label, the user's name, or what differs, such as "gga=off"
    values: dict[str, Any]  # of the table's keys that its recipe has; None if not yet chosen
    parameters: int | None  # these two are None if an arm without a model does not state them
    macs_per_second: int | None
    runs: list[Run]  # one per seed of the study, finished or not; without a model, all are equal
    audio_samples: list[AudioSample] = field(default_factory=list)
    embeddings: pd.DataFrame | None = None  # `speaker`, and `vector` holding arrays

    is_baseline: bool = False
    skipped_stages: list[str] = field(default_factory=list)  # kinds that its model does not use
    real_time_factor: float | None = None  # None unless the table's rows were timed together
    kind: Literal["trained", "estimates", "mixture"] = "trained"
    recipe: str | None = None  # these two are None unless the arm sets one of them
    preset: str | None = None
    steps: int | None = None  # optimizer steps of all its stages, averaged over finished seeds
    trials: int | None = None  # of the search that ran for this arm itself
    is_audio_only: bool = False


@dataclass(frozen=True)
class CitedRow:
    name: str
    source: str
    parameters: float | None
    macs_per_second: float | None
    scores: dict[str, dict[str, float]]  # by test set and metric


@dataclass(frozen=True)
class Table:
    name: str
    design: Literal["baseline", "grid", "vary", "arms", "studies"]  # the last for `avsweep compare`
    varied: list[str]  # the dotted keys that the design sets
    rechosen: list[str]  # the keys that are selected again on validation for each arm
    arms: list[Arm]  # with the baseline, once; in a grid it may lie outside the cells
    levels: dict[str, list[Any]] = field(default_factory=dict)  # of a grid or a `vary`
    frozen_front_end: Literal["included", "excluded"] | None = None  # in the arms' costs
    cited: list[CitedRow] = field(default_factory=list)
    caption: str | None = None
    label: str | None = None  # of the LaTeX float
    columns: list[str] | None = None  # metrics and `EXTRA_COLUMNS`; None for the default
    deviation: bool = False  # whether a mean is followed by its standard deviation over seeds


@dataclass(frozen=True)
class Search:
    keys: list[str]
    objectives: list[str]  # a label for each; several make it a Pareto search
    requested: int
    exhausted: bool  # the space has fewer points than were requested
    seed: int
    early_stopping: bool
    overrides: dict[str, Any]
    constraints: dict[str, float]

    trials: pd.DataFrame
    """`trial`, `state`, a column per key (None if not sampled), `objective`, `epochs`, `error`.

    `objective` is the first objective, NaN unless complete. A Pareto search adds `objective_2`, ...
    """

    winner: int | None
    importances: dict[str, float]  # empty with too few complete trials
    out_of_time: bool = False  # `search.hours` elapsed
    budget: float | None = None  # these two are in full trainings
    spent_budget: float | None = None
    sampler: str = "tpe"
    study_trial: int | None = None  # with the study's values, or the nearest ones in the space
    contains_study_values: bool = False
    keys_at_bounds: list[str] = field(default_factory=list)  # the winner's, at an end of a range


def get_objective_columns(count: int) -> list[str]:
    """Return the column names of `count` objectives, in the trials table and in MLflow."""
    return ["objective", *(f"objective_{n}" for n in range(2, count + 1))]


@dataclass(frozen=True)
class Data:
    name: str
    synthetic: bool
    split_by: str
    test_speakers_seen: bool
    fingerprints: dict[str, str]  # these three by split: "train", "validation", "test"
    clips: dict[str, int]
    speakers: dict[str, int]
    mixtures: dict[str, int]  # for "validation" and "test"
    mixing: str  # a sentence on talkers, ratios, rooms and noise

    # By split, whether any scene has clean sources, and a text. Older studies recorded neither.
    referenced: dict[str, bool] = field(default_factory=dict)
    transcribed: dict[str, bool] = field(default_factory=dict)

    # By split, the parts of data sets that make it up. Empty for one corpus split by `split_by`.
    origins: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # sentences on overlap, sampling and speakers
    speakers_identified: bool = False  # one set names the training and the test speakers


@dataclass(frozen=True)
class TestSet:
    name: str  # empty for the test split of a study without named test sets
    digest: str = ""  # of its clips and its reference signal; empty if it was not recorded
    origins: list[str] = field(default_factory=list)
    mixtures: int = 0
    speakers: int = 0
    mixing: str = ""  # a sentence on its simulated mixtures
    speakers_seen: bool = False  # in training


@dataclass(frozen=True)
class Compute:
    trainings: int  # distinct training stages, the search's among them
    seconds: float  # their total worker time
    seconds_shared: float  # the additional time if each row and trial were trained separately
    seconds_pruned: float  # the estimated remaining time of the pruned trials
    hardware: str
    versions: dict[str, list[str]] = field(default_factory=dict)  # that any stage ran with
    unversioned_stages: int = 0  # trainings and tests from before versions were recorded


@dataclass(frozen=True)
class StudyResults:
    name: str
    recipe: str
    preset: str
    finished: bool  # False during a study or after an interruption
    seeds: list[int]
    metrics: list[Metric]  # the first is the primary one
    reference: str  # "reverberant" or "dry"
    monitors: dict[str, str]  # the metric that selects the checkpoint, by stage kind
    data: Data
    search: Search | None
    retuned: dict[str, Search]  # by "TABLE/ARM", for tables that repeat the search per arm
    tables: list[Table]  # empty until the search has a best trial
    best_yaml: str | None
    compute: Compute
    timing_hardware: str | None = None  # of the real-time factors
    test_sets: list[TestSet] = field(default_factory=lambda: [TestSet("")])

    # Of the driver in the study's last run. Only avsweep 0.2.0 and earlier recorded these.
    versions: dict[str, str] = field(default_factory=dict)
    commit: str | None = None
