"""The base class of all settings sections."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """A pydantic model that is immutable, and rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
