"""The study schema. A recipe's sections are validated once the recipe is loaded."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from .ablations import Ablation
from .dotted_keys import FlatConfig
from .search import Search
from .slurm import SlurmSettings
from .validation import SchemaModel

MAX_SEEDS = 100
MAX_TEST_SETS = 50
MAX_TOTAL_ARMS = 5000
MAX_TRAININGS = 250_000


class Resources(SchemaModel):
    """The resources and fault tolerance of one training. None selects a value for the machine."""

    workers: int | None = Field(default=None, ge=1)
    cpus_per_worker: int | None = Field(default=None, ge=1)
    gpus_per_worker: float | None = Field(default=None, ge=0, le=1)
    parallel: int | None = Field(default=None, ge=1)  # concurrent trainings
    # Consecutive attempts at a stage without progress.
    retries: int = Field(default=2, ge=0, le=100)
    checkpoint_minutes: float = Field(default=10, gt=0)  # within an epoch
    wait_minutes: float = Field(default=30, ge=0)  # for a node or for S3
    stall_minutes: float = Field(default=30, gt=0, le=10**6)  # without a step or a scored batch
    slurm: SlurmSettings = SlurmSettings()


Count = Annotated[int, Field(ge=1)] | Literal["all"]


class RetentionSettings(SchemaModel):
    """How many of a search's best trials retain each large file. Table models retain both."""

    checkpoints: Count = 5
    weights: Count = "all"

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_count(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value.lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError(f"expected a count of at least 1, or all, got {value!r}") from None


class StudySchema(SchemaModel):
    name: str
    recipe: str
    preset: str = "paper"
    label: str | None = Field(default=None, min_length=1)  # the baseline's name in reports
    search: Search | None = None
    ablations: dict[str, Ablation] = {}
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(
        default=[0], min_length=1, max_length=MAX_SEEDS
    )
    resources: Resources = Resources()
    keep: RetentionSettings = RetentionSettings()
    storage: str | None = None
    tracking: str | None = None

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not re.fullmatch(r"[^\s._/\\][^/\\\x00-\x1f]*", name) or len(name.encode()) > 200:
            raise ValueError(
                f"{name!r} is not a valid directory name: use at most 200 bytes, no slash, and no "
                "leading dot, space or underscore"
            )
        return name

    @field_validator("seeds", mode="before")
    @classmethod
    def _expand_seed_count(cls, seeds: Any) -> Any:
        if isinstance(seeds, list):
            return seeds
        if not str(seeds).isdecimal() or not 1 <= int(seeds) <= MAX_SEEDS:
            raise ValueError(f"expected a count from 1 to {MAX_SEEDS} or a list, got {seeds!r}")
        return list(range(int(seeds)))

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"seeds={self.seeds} contains a seed twice")
        if self.search and self.search.seed in self.seeds:
            raise ValueError(
                f"seeds contains search.seed={self.search.seed}, which would favour the best trial"
            )
        for name, ablation in self.ablations.items():
            if self.label in ablation.arms:
                raise ValueError(f"label={self.label!r} is also an arm of ablations.{name}")
            if ablation.retune and not self.search:
                raise ValueError(f"ablations.{name}.retune requires a search section")
        return self

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        tables = self.ablations.values()
        if (arms := sum(table.size for table in tables)) > MAX_TOTAL_ARMS:
            raise ValueError(f"the tables have {arms:,} arms; the maximum is {MAX_TOTAL_ARMS:,}")
        searches = 1 + sum(table.size for table in tables if table.retune)
        trials = searches * self.search.max_trainings if self.search else 0
        if (trainings := trials + (1 + arms) * len(self.seeds)) > MAX_TRAININGS:
            raise ValueError(
                f"the trials, arms and seeds need {trainings:,} trainings; the maximum is "
                f"{MAX_TRAININGS:,}"
            )
        return self


class Study(StudySchema):
    settings: FlatConfig = {}
    """All other sections: `data`, `evaluate` and the recipe's."""
    test_sets: dict[str, FlatConfig] = {}
    """`evaluate.test_sets`. It is apart from `settings`, since its names may contain dots."""

    @property
    def recipes(self) -> list[str]:
        """The recipes of the baseline and of the arms."""
        changes = (c for table in self.ablations.values() for _, c in table.list_changes())
        names = [self.recipe, *(c["recipe"] for c in changes if isinstance(c.get("recipe"), str))]
        return list(dict.fromkeys(names))
