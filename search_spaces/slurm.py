"""The `resources.slurm` section: the allocation that `--address slurm` requests."""

import re
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from .validation import SchemaModel

# Without these, avsweep could not find the job or its log.
_RESERVED_OPTIONS = frozenset(
    ["array", "chdir", "cluster", "clusters", "error", "job-name", "output", "wait", "wrap"]
)
_OPTION = re.compile(r"--([a-z][a-z-]*)(?:[= ](.*))?", re.DOTALL)
_TEXT = r"^[^\x00-\x1f]+$"


class SlurmSettings(SchemaModel):
    """None leaves a value to Slurm. Slurm validates the text values."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    nodes: int = Field(default=1, ge=1, le=1000)
    gpus_per_node: int | None = Field(default=None, ge=0, le=1000)
    cpus_per_node: int | None = Field(default=None, ge=1, le=10_000)
    memory: str | None = None  # per node
    time: str | None = None
    partition: str | None = Field(default=None, pattern=_TEXT)
    account: str | None = Field(default=None, pattern=_TEXT)
    options: list[str] = Field(default=[], max_length=100)

    @field_validator("memory")
    @classmethod
    def _normalize_memory(cls, text: str | None) -> str | None:
        """Require a unit, since Slurm would read `64` as megabytes."""
        if text is None or text == "0":  # all of the node's memory
            return text
        if not (size := re.fullmatch(r"(\d+) ?([KMGT])(I?B)?", text.upper())):
            raise ValueError(f"expected a whole number with a unit, such as 64G, got {text!r}")
        return size[1] + size[2]

    @field_validator("time")
    @classmethod
    def _validate_time(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
            raise ValueError(f"expected MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS, got {text!r}")
        return text

    @field_validator("options", mode="before")
    @classmethod
    def _list_options(cls, options: Any) -> Any:
        if isinstance(options, dict):
            return [
                f"--{str(name).lstrip('-').replace('_', '-')}" + f"={value}" * (value is not True)
                for name, value in options.items()
                if value is not None and value is not False
            ]
        return re.split(r"\s+(?=--)", options) if isinstance(options, str) else options or []

    @field_validator("options")
    @classmethod
    def _normalize_options(cls, options: list[str]) -> list[str]:
        normalized = []
        for option in options:
            if "\0" in option or not (parts := _OPTION.fullmatch(option)):
                raise ValueError(f"expected --NAME or --NAME=VALUE, got {option!r:.200}")
            name, value = parts.groups()
            if name in _RESERVED_OPTIONS:
                raise ValueError(f"--{name} is reserved, since avsweep must follow the job")
            normalized.append(f"--{name}" if value is None else f"--{name}={value}")
        return normalized
