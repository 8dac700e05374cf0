"""The `train` section of a study."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ..models.plugins import allow_plugin_or, check_arguments_are_read
from ..models.settings import Settings


class TrainSettings(Settings):
    """The settings of the optimizer, the schedule and the epoch loop."""

    EXECUTION_ONLY: ClassVar[frozenset[str]] = frozenset(
        {"micro_batch", "recompute", "compile", "log_every_steps"}
    )
    """These affect only memory, speed and logging, and are not hashed."""
    PLUGIN_FIELDS: ClassVar[tuple[str, ...]] = ("optimizer", "schedule")

    epochs: int = Field(default=100, ge=0)  # 0 scores the starting weights
    steps_per_epoch: int | None = Field(default=None, ge=1)  # None: one mixture per training clip
    batch_size: int = Field(default=8, ge=1)  # global, over all workers
    optimizer: Annotated[str, allow_plugin_or("adam", "adamw")] = "adam"
    optimizer_args: dict[str, Any] = {}
    lr: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    clip_norm: float | None = Field(default=5.0, gt=0)
    schedule: Annotated[str, allow_plugin_or("constant", "cosine", "plateau")] = "constant"
    schedule_args: dict[str, Any] = {}  # of a plug-in
    warmup_steps: int = Field(default=0, ge=0)
    plateau_patience: int = Field(default=20, ge=1)
    plateau_factor: float = Field(default=0.5, gt=0, lt=1)
    stop_patience: int | None = Field(default=None, ge=1)
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    monitor: str = "loss"

    log_every_steps: int = Field(default=20, ge=1)
    # For these three, None selects a value automatically.
    micro_batch: int | None = Field(default=None, ge=1)  # clips per forward pass on one worker
    recompute: bool | None = None  # activation checkpointing
    compile: bool | None = None

    @model_validator(mode="after")
    def _validate_arguments(self) -> Self:
        check_arguments_are_read(self, "schedule", "schedule_args")
        return self
