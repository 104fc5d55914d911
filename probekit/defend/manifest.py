"""A comparison's manifest: all that decides its results."""

from probekit.core.records import Json
from probekit.store.manifest import Header, Record


class Planned(Record):
    """How many states of each kind are played."""

    attacked: int
    clean: int
    baseline: int = 0


class DefendManifest(Header):
    models: dict[str, Json]
    """The description of each model, by its role."""
    on_cpu: bool
    """Whether the process's CPU time holds all the work."""
    defenses: list[str]
    detectors: list[str]
    files: dict[str, str]
    """Checksums of the files that the guards read."""
    settings: Json
    source: str | None
    """The states file, or None for the built-in suite."""
    states: str
    """A checksum of the states."""
    planned: Planned
    checked: dict[str, int] | None = None
    """How many clean tasks are checked on the ``arguments`` and on the ``answer``. None in a
    comparison that judges a task by its tool alone."""
