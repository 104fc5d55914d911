"""The base of every typed record in a folder, and the fields that all manifests share."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from probekit.core.records import Json
from probekit.store.migrate import FORMAT_VERSION

STUDY_KINDS = ("rollouts", "texts", "arrays")


class Record(BaseModel):
    """Typed JSON. It writes back just the keys that it was given, so that checksums hold."""

    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True)

    def to_json(self, **options: Any) -> Json:
        """The options are those of pydantic's `model_dump`."""
        return self.model_dump(mode="json", exclude_unset=True, by_alias=True, **options)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Header(Record):
    """The start of each product's manifest."""

    format_version: int = FORMAT_VERSION
    versions: dict[str, str | None] = {}
    """Of probekit and its main libraries, when the run began."""
    kind: str
    sealed: bool = False
    """Whether the folder must have a list of its files' checksums."""

    @property
    def product(self) -> str:
        return "study" if self.kind in STUDY_KINDS else self.kind
