"""The `search` section of a study, with the distributions of its settings."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from .dotted_keys import FlatConfig, flatten_config
from .validation import SchemaModel

MAX_CHOICES = 1000
MAX_TRIALS = 100_000
DEFAULT_TRIALS = 20
BUILT_IN_SAMPLERS = "auto", "tpe", "gp", "random"


class Distribution(SchemaModel):
    """The values of one searched setting: `choices`, or a range that includes both bounds."""

    choices: list[Any] | None = Field(default=None, min_length=1, max_length=MAX_CHOICES)
    low: float | None = None
    high: float | None = None
    log: bool = False
    step: float | None = Field(default=None, gt=0)
    when: FlatConfig = {}  # a value, or a list of them, for each key

    @model_validator(mode="before")
    @classmethod
    def _wrap_choice_list(cls, value: Any) -> Any:
        if isinstance(value, list):
            return {"choices": value}
        if not isinstance(value, dict):
            raise ValueError(
                f"expected a list of choices or {{low: ..., high: ...}}, got {value!r}"
            )
        return value

    @field_validator("when")
    @classmethod
    def _flatten_condition(cls, when: FlatConfig) -> FlatConfig:
        return flatten_config(when)

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        if self.choices is not None:
            if self.low is not None or self.high is not None or self.log or self.step:
                raise ValueError("expected either choices or a range, got both")
        elif self.low is None or self.high is None:
            raise ValueError("expected both low and high, or a list of choices")
        elif self.low > self.high:
            raise ValueError(f"low={self.low:g} must not exceed high={self.high:g}")
        elif self.log and (self.low <= 0 or self.step):
            raise ValueError(
                f"log=true requires low > 0 and no step, got low={self.low:g}, step={self.step}"
            )
        return self


def is_distribution(mapping: Mapping[str, Any]) -> bool:
    """Return whether `mapping` is a distribution, and not a section such as `{lr: [0.1, 0.01]}`."""
    has_field = any(key.partition(".")[0] in Distribution.model_fields for key in mapping)
    return has_field or not any(isinstance(value, list | dict) for value in mapping.values())


class EarlyStopping(SchemaModel):
    grace_epochs: int | None = Field(default=None, ge=1)  # None: derived from the epoch count
    reduction: float = Field(default=3, gt=1)


class Search(SchemaModel):
    space: dict[str, Distribution] = Field(min_length=1)
    trials: int | None = Field(default=None, ge=1, le=MAX_TRIALS)
    budget: float | None = Field(default=None, ge=1, le=MAX_TRIALS)  # in full trainings
    start: list[FlatConfig] = Field(default=[], max_length=MAX_CHOICES)
    sampler: str = "auto"
    hours: float | None = Field(default=None, gt=0)  # no trial starts after this time
    objective: list[dict[str, float]] = Field(default=[{"si_snri": 1}], min_length=1)
    """Weights by metric. More than one entry makes it a Pareto search."""
    overrides: FlatConfig = {}
    early_stopping: EarlyStopping | None = EarlyStopping()
    constraints: dict[Literal["params", "macs"], float] = {}  # upper limits
    post_hoc_points: int = Field(default=11, ge=2, le=1000)
    seed: int = Field(default=1000, ge=0, lt=2**32)

    @property
    def trial_limit(self) -> int:
        return self.trials or (MAX_TRIALS if self.budget else DEFAULT_TRIALS)

    @property
    def max_trainings(self) -> int:
        """An upper bound on the search's work, in full trainings."""
        return min(self.trial_limit, math.ceil(self.budget or MAX_TRIALS))

    @field_validator("start")
    @classmethod
    def _flatten_start_points(cls, points: list[FlatConfig]) -> list[FlatConfig]:
        return [flatten_config(point) for point in points]

    @field_validator("sampler")
    @classmethod
    def _validate_sampler(cls, name: str) -> str:
        if name not in BUILT_IN_SAMPLERS and ":" not in name:
            raise ValueError(
                f"expected {', '.join(BUILT_IN_SAMPLERS)} or module:Class, got {name!r:.200}"
            )
        return name

    @field_validator("space", mode="before")
    @classmethod
    def _flatten_space(cls, value: Any) -> Any:
        return flatten_config(value, is_distribution) if isinstance(value, dict) else value

    @field_validator("objective", mode="before")
    @classmethod
    def _normalize_objective(cls, value: Any) -> Any:
        objectives = value if isinstance(value, list) else [value]
        return [{item: 1} if isinstance(item, str) else item for item in objectives]

    @field_validator("overrides")
    @classmethod
    def _flatten_overrides(cls, value: FlatConfig) -> FlatConfig:
        return flatten_config(value)

    @field_validator("early_stopping", mode="before")
    @classmethod
    def _parse_early_stopping(cls, value: Any) -> Any:
        if isinstance(value, bool | str):
            try:
                return {} if TypeAdapter(bool).validate_python(value) else None
            except ValidationError:
                raise ValueError(
                    f"expected true, false or {{grace_epochs: ..., reduction: ...}}, got {value!r}"
                ) from None
        return value

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if not all(any(weights.values()) for weights in self.objective):
            raise ValueError("each objective needs a metric with a nonzero weight")
        if common_keys := sorted(self.space.keys() & self.overrides.keys()):
            raise ValueError(f"{common_keys[0]} is both in space and in overrides")
        return self
