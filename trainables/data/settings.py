"""The `data` section of a study."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from ...models.constants import FRAME_RATE
from ...models.settings import Settings
from .video_augmentation import DamageSettings, Probability

SYNTHETIC = "synthetic"  # as `path`: the built-in corpus
SIMULATED = "simulated"  # as `rirs` or `noise`: generated on the fly

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
HELD_OUT = SPLITS[1:]

Decibels = Annotated[float, Field(ge=-100, le=100)]

MAX_MIXTURES = 1_000_000
DEFAULT_RATIO_DB = (-5.0, 5.0)


def _validate_talkers(talkers: tuple[float, float, float]) -> tuple[float, float, float]:
    if not math.isclose(sum(talkers), 1, abs_tol=0.011):  # accepts 0.33 for a third
        raise ValueError(
            f"the probabilities of 2, 3 and 4 talkers must sum to 1, got {sum(talkers):g}"
        )
    return talkers


def _validate_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"expected [low, high], got [{bounds[0]:g}, {bounds[1]:g}]")
    return bounds


DecibelRange = Annotated[tuple[Decibels, Decibels], AfterValidator(_validate_range)]
Talkers = Annotated[tuple[Probability, Probability, Probability], AfterValidator(_validate_talkers)]


class SceneSettings(Settings):
    """How mixtures are simulated."""

    talkers: Talkers = (1.0, 0.0, 0.0)  # the probabilities of 2, 3 and 4
    ratio_db: DecibelRange | None = None  # None: see `DataIndex.get_ratio_range`
    rirs: str | None = Field(default=None, min_length=1)
    noise: str | None = Field(default=None, min_length=1)
    snr_db: DecibelRange = (0.0, 20.0)

    @property
    def max_talkers(self) -> int:
        return max(count for count, probability in enumerate(self.talkers, start=2) if probability)

    def get_scene_overrides(self) -> dict[str, Any]:
        """Return the scene settings that were given explicitly."""
        keys = self.model_fields_set & SceneSettings.model_fields.keys()
        return {key: getattr(self, key) for key in sorted(keys)}


class TrainingDataSettings(SceneSettings):
    """The `data.training` section. A scene setting that it omits has its value in `data`."""

    fraction: float = Field(default=1.0, gt=0, le=1)


class TestSetSettings(SceneSettings):
    """An entry of `evaluate.test_sets`. A setting that it omits has its value in `data`."""

    path: str | None = Field(default=None, min_length=1)  # None: the study's test split
    mixtures: int | None = Field(default=None, ge=1, le=MAX_MIXTURES)


class DataSettings(SceneSettings):
    """The datasets, their splits, and how mixtures are simulated."""

    # Each is one dataset or several. Without the last two, `path` provides all three splits.
    path: str | tuple[str, ...]
    validation: str | tuple[str, ...] | None = None
    test: str | tuple[str, ...] | None = None
    split_by: Literal["speaker", "utterance"] = "speaker"
    seed: int = Field(default=0, ge=0)  # of the splits and the fixed mixtures, not of training
    validation_share: float = Field(default=0.1, gt=0, lt=1)
    test_share: float = Field(default=0.1, gt=0, lt=1)
    allow_validation_overlap: bool = False  # keep validation clips that are also in other splits
    # None: derived from the split's size
    validation_mixtures: int | None = Field(default=None, ge=1, le=MAX_MIXTURES)
    test_mixtures: int | None = Field(default=None, ge=1, le=MAX_MIXTURES)

    # These affect training examples only.
    remix: bool | None = None  # remix the sources of published mixtures; None: `should_remix`
    segment_seconds: float = Field(default=2.0, ge=0.2, le=60)
    augment_lips: bool = True  # a random crop, and a flip half the time
    damage: DamageSettings = DamageSettings()
    training: TrainingDataSettings = TrainingDataSettings()

    @field_validator("path", "validation", "test", mode="before")
    @classmethod
    def _validate_sources(cls, value: object) -> object:
        names = value if isinstance(value, list | tuple) else [value]
        if value is not None and not (names and all(n and isinstance(n, str) for n in names)):
            raise ValueError(f"expected a directory, a manifest or a list of them, got {value!r}")
        return value

    @model_validator(mode="after")
    def _validate_shares(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError(
                f"validation_share={self.validation_share:g} and test_share={self.test_share:g} "
                "leave nothing for training"
            )
        return self

    def get_sources(self, key: str) -> tuple[str, ...]:
        """Return the distinct datasets in the setting `key`: `path`, `validation` or `test`."""
        sources = getattr(self, key) or ()
        return (sources,) if isinstance(sources, str) else tuple(dict.fromkeys(sources))

    @property
    def should_remix(self) -> bool:
        """`remix`, by default whether the settings request scenes unlike published ones."""
        if self.remix is not None:
            return self.remix
        is_nondefault = self.max_talkers > 2 or self.ratio_db not in (None, DEFAULT_RATIO_DB)
        return bool(self.rirs or self.noise or is_nondefault)

    def apply_training_overrides(self) -> "DataSettings":
        """Return the settings of the training split."""
        overrides = self.training.get_scene_overrides()
        return self.model_copy(update=overrides) if overrides else self

    def apply_test_set(self, test_set: TestSetSettings) -> "TestSetData":
        overrides = test_set.get_scene_overrides()
        if "mixtures" in test_set.model_fields_set:
            overrides["test_mixtures"] = test_set.mixtures
        return TestSetData.model_construct(**dict(self) | overrides, base=self, test_set=test_set)

    @property
    def segment_frames(self) -> int:
        return round(self.segment_seconds * FRAME_RATE)


class TestSetData(DataSettings):
    """The settings `base` with the overrides of `test_set`. Only its test split is valid."""

    base: DataSettings
    test_set: TestSetSettings
