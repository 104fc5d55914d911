"""A study's manifest.json: the settings, the model, what is stored, and the plan of its shards."""

from typing import Literal

from probekit.core.records import Json
from probekit.store.manifest import Header, Record
from probekit.study.settings.capture import CaptureSpec

Kind = Literal["rollouts", "texts", "arrays"]


class ModelRecord(Record):
    """A stored `ModelInfo`. Imported arrays have at most a name and a width."""

    name: str = ""
    revision: str | None = None
    fingerprint: str = ""
    weights: str = ""
    architecture: str = ""
    dtype: str = ""
    device: str = ""
    d_model: int = 0
    blocks: int = 0
    context_length: int | None = None
    extras: str | None = None
    """None if the run did not record it."""
    end_tokens: list[int] | None = None
    recommended: dict[str, int | float] = {}
    path: str = ""
    path_reason: str = ""


class Inputs(Record):
    """Checksums of a run's states and prompts."""

    states: str = ""
    prompts: str = ""


class Shard(Record):
    """A shard of the plan.

    In a first plan it takes the next ``states`` states, in order. The plan of a run that has grown
    or was merged names each shard's ``members``.
    """

    role: str
    states: int = 0
    members: dict[str, tuple[int, int]] = {}
    """For each state, the index of its first rollout in this shard, and how many there are."""
    owner: str | None = None
    """The owner in its commit record, if it was committed under an earlier manifest."""
    settled: bool = False
    """Whether it holds exactly its ``members``, and waits for no screening."""
    replayed: bool = False
    """Whether its rollouts come from another run or a token export, and must not be sampled."""


class Plan(Record):
    batch_rows: int = 1
    shard_batches: int = 1
    shards: list[Shard] = []

    @property
    def names_members(self) -> bool:
        return any(shard.members for shard in self.shards)

    def with_role(self, role: str) -> list[int]:
        return [index for index, shard in enumerate(self.shards) if shard.role == role]


class Growth(Record):
    merged: int
    """How many runs were merged into this one. 0 if it has only grown."""


class Look(Record):
    """The size of a run when it was analysed, and each layout's verdict."""

    states: int
    groups: int
    rollouts: int
    verdicts: dict[str, str | None]


class Manifest(Header):
    kind: Kind
    replay: bool = False
    """Whether the rollouts are replies that the states had recorded."""
    labels: Json | None = None
    """For texts: the ``positive`` and ``negative`` label, the ``classes``, or the ``lowest`` and
    ``highest`` number."""
    settings: CaptureSpec = CaptureSpec()
    model: ModelRecord = ModelRecord()
    template: Json = {}
    """The renderer's record of how prompts are written."""
    content: str | None = None
    """For imported arrays, a checksum of all that was given."""
    inputs: Inputs = Inputs()
    layouts: list[str]
    layers: list[int]
    has_embedding: bool = False
    positions: list[int]
    sentences: int = 0
    readouts: list[str] = []
    """The names of the readouts in the prompts."""
    skipped: list[str] = []
    """The states that were too long for the model."""
    extra_readouts: list[str] = []
    same_layouts: dict[str, str] | None = None
    """Layouts that were left out, each with the one that gives the same prompts. None in a run
    that samples equal prompts separately."""
    advice: str | None = None
    growth: Growth | None = None
    """None if the run has neither grown nor been merged."""
    seeds: list[int] = []
    """Those of the runs that were merged into this one."""
    looks: list[Look] = []
    """Its analyses before it grew or was merged, which the verdict allows for."""
    plan: Plan = Plan()

    @property
    def is_sampled(self) -> bool:
        return self.kind == "rollouts" and not self.replay

    @property
    def open_shards(self) -> list[int]:
        """The main shards whose states the screening chooses: all, until the run grows."""
        if not self.settings.screening_rollouts:
            return []
        main = self.plan.with_role("main")
        return [index for index in main if not self.plan.shards[index].settled]

    @property
    def merged_runs(self) -> int:
        return self.growth.merged if self.growth else 0

    @property
    def all_seeds(self) -> list[int]:
        return self.seeds or [self.settings.seed]
