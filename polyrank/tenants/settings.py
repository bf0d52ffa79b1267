"""The settings that an operator gives a tenant."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from polyrank.errors import RequestError

_ID = r"[A-Za-z0-9][A-Za-z0-9._@+-]{0,127}"

# What becomes of a control token, such as <|im_end|>, that is typed in a message.
ControlTokensSetting = Literal["tokens", "text"]

_Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Rate = Annotated[int, Field(ge=1, lt=1 << 62)]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TenantLimits(_Strict):
    """A tenant's limits. One that is not set does not apply."""

    requests_per_minute: _Rate | None = None
    tokens_per_minute: _Rate | None = None
    tokens_per_month: _Count | None = None  # prompt and completion tokens, in a calendar month of UTC
    max_concurrent: _Rate | None = None
    max_queued: _Rate | None = None  # of those, how many may be waiting for their first token
    max_adapters: _Count | None = None
    max_adapter_bytes: _Count | None = None  # of all stored versions


class TenantSettings(_Strict):
    weight: float = Field(1.0, ge=0.001, le=1000)
    sharing: str = Field("boundaries", pattern=f"^(boundaries|private|group:{_ID})$")
    control_tokens: ControlTokensSetting | None = None  # None follows the server
    limits: TenantLimits = TenantLimits()
    suspended: bool = False


class Tenant(TenantSettings):
    id: str
    created: float  # Unix time


class ConfiguredTenant(TenantSettings):
    """A tenant as the --config file describes it, with its keys."""

    keys: list[Annotated[str, Field(pattern=r"^[!-~]{16,512}$")]] = Field([], repr=False)
    key_hashes: list[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]] = []  # SHA-256


def check_id(tenant: str) -> None:
    if not re.fullmatch(_ID, tenant):
        raise RequestError("A tenant's id is up to 128 letters, digits and ._@+-, and starts with one of the first two")
