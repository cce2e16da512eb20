"""The base of every group of settings."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """Validated, immutable settings that reject unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, serialize_by_alias=True
    )
