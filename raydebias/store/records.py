"""The base of the records in an output folder."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    """Keys that no field names are kept, and a field that was never set is not written."""

    model_config = ConfigDict(extra="allow")

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)
