"""The `ablations` section: designs that expand into arms."""

import itertools
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .dotted_keys import FlatConfig, flatten_config
from .errors import prefix_errors
from .validation import SchemaModel, validate_model

BASELINE = "baseline"
MIXTURE = "Mixture"
MAX_ARMS = 1000
RECIPE_KEYS = ("recipe", "preset")  # an arm that sets one of these starts from a preset
EXTRA_COLUMNS = (
    "settings",
    "delta",
    "p",
    "rank",
    "seeds",
    "steps",
    "trials",
    "params",
    "macs",
    "rtf",
)

Levels = dict[str, Annotated[list[Any], Field(min_length=1)]]


class CitedRow(SchemaModel):
    """Published figures of a model that the study does not run."""

    source: str = Field(min_length=1)
    params: float | None = Field(default=None, ge=0)
    macs: float | None = Field(default=None, ge=0)  # per second of audio
    scores: dict[str, dict[str, float] | float] = Field(min_length=1)
    """By test set and metric; in a study without test sets, by metric."""


class EstimatesArm(SchemaModel):
    """An arm whose estimates other software has written."""

    estimates: dict[str, str] | str = Field(min_length=1)  # a directory, or one for each test set
    params: float | None = Field(default=None, ge=0)
    macs: float | None = Field(default=None, ge=0)


class Ablation(SchemaModel):
    """One table of a study. At most one of `grid`, `vary` and `arms` is set."""

    grid: Levels = {}
    vary: Levels = {}
    arms: dict[str, FlatConfig] = {}
    retune: bool = False
    cited: dict[str, CitedRow] = Field(default={}, max_length=MAX_ARMS)
    mixture_row: bool = False
    caption: str | None = Field(default=None, min_length=1)
    label: str | None = Field(default=None, min_length=1)  # of the LaTeX float
    columns: list[str] | None = Field(default=None, min_length=1)  # metrics and `EXTRA_COLUMNS`
    deviation: bool = False  # mean ± standard deviation over seeds

    @field_validator("grid", "vary", mode="before")
    @classmethod
    def _flatten_levels(cls, levels: Any) -> Any:
        return flatten_config(levels) if isinstance(levels, dict) else levels

    @field_validator("arms")
    @classmethod
    def _flatten_arms(cls, arms: dict[str, FlatConfig]) -> dict[str, FlatConfig]:
        if arms.get(BASELINE):
            raise ValueError(f"the arm name {BASELINE!r} is reserved for the arm without overrides")
        return {name: flatten_config(changes) for name, changes in arms.items() if name != BASELINE}

    @model_validator(mode="after")
    def _validate_design(self) -> Self:
        design_count = sum(map(bool, [self.grid, self.vary, self.arms]))
        if design_count > 1 or not (design_count or self.cited or self.mixture_row):
            raise ValueError("expected exactly one of grid, vary and arms")
        if self.mixture_row and MIXTURE in self.arms:
            raise ValueError(f"the arm name {MIXTURE!r} is reserved for mixture_row")
        if any(map(_is_estimates_key, self.levels)):
            raise ValueError("estimates can only be set in arms")
        if self.size > MAX_ARMS:
            count = f"{self.size:,}" if self.size <= 10**12 else f"over {10**12:,}"
            raise ValueError(f"the design has {count} arms; the maximum is {MAX_ARMS:,}")
        return self

    @property
    def size(self) -> int:
        """The number of arms, computed without enumerating them."""
        sizes = [len(levels) for levels in self.levels.values()]
        return math.prod(sizes) if self.grid else sum(sizes) + len(self.arms)

    @property
    def design(self) -> Literal["grid", "vary", "arms"]:
        return "grid" if self.grid else "vary" if self.vary else "arms"

    @property
    def levels(self) -> dict[str, list[Any]]:
        return self.grid or self.vary

    @property
    def keys(self) -> list[str]:
        """The keys that the trained arms set."""
        changes = [self.levels] if self.levels else [c for _, c in self.list_changes()]
        return list(dict.fromkeys(key for overrides in changes for key in overrides))

    def list_changes(self) -> list[tuple[str | None, FlatConfig]]:
        """Return each trained arm's name (None unless the user named it) and its overrides."""
        if self.grid:
            cells = itertools.product(*self.grid.values())
            return [(None, dict(zip(self.grid, cell, strict=True))) for cell in cells]
        if self.vary:
            return [(None, {key: level}) for key, levels in self.vary.items() for level in levels]
        return [(n, c) for n, c in self.arms.items() if not any(map(_is_estimates_key, c))]

    def get_estimates_arms(self) -> dict[str, EstimatesArm]:
        """Return the arms that set `estimates`, or raise BadInput for an invalid one."""
        arms = {}
        for name, changes in self.arms.items():
            if any(map(_is_estimates_key, changes)):
                with prefix_errors(f"{name}, an arm of estimates"):
                    arms[name] = validate_model(EstimatesArm, changes)
        return arms


def _is_estimates_key(key: str) -> bool:
    return key.partition(".")[0] == "estimates"
