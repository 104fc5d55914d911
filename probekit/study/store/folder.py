"""A study's folder: its manifest, its inputs, and the shards that the manifest plans."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from probekit.core.errors import DamagedRunError
from probekit.core.records import Json, State
from probekit.store import commits
from probekit.store.folder import MANIFEST, Folder, store_files
from probekit.study.store import tables
from probekit.study.store.manifest import Manifest

STATES, PROMPTS = "states.jsonl", "prompts.parquet"
ROLLOUTS = "rollouts.parquet"
REPAIR = "Run the same capture again: it recomputes the damaged part alone."
_PASSED = "screening.json"


@dataclass(frozen=True)
class Health:
    """The state of a run's shards."""

    committed: dict[int, commits.Commit]
    missing: list[int]
    damaged: dict[int, str]


class RunFolder(Folder[Manifest]):
    """A study's folder, which is filled one shard of rollouts at a time.

    With screening, the plan has room in its main shards for every state. Those that pass fill them
    from the first, so that batches stay full, and the shards that are left over stay empty.
    """

    PRODUCT, SCHEMA = "study", Manifest

    @staticmethod
    def write_manifest(path: Path, manifest: Json) -> None:
        store_files(path, {MANIFEST: commits.sealed(manifest)})

    @property
    def shard_count(self) -> int:
        return len(self.manifest.plan.shards)

    def shard(self, index: int) -> tuple[Path, str]:
        """A shard's folder, and the owner that its commit record must name."""
        earlier = self.manifest.plan.shards[index].owner
        return self.path / "shards" / f"{index:05d}", earlier or f"{self.identity}/{index}"

    @property
    def inputs(self) -> tuple[Path, str]:
        """The folder of the states and prompts, and its owner."""
        return self.path / "inputs", self.identity

    def health(self, *, deep: bool = False) -> Health:
        health = Health({}, [], {})
        for index in range(self.shard_count):
            folder, owner = self.shard(index)
            if not folder.exists():
                health.missing.append(index)
                continue
            try:
                health.committed[index] = commits.check(folder, owner, deep=deep)
            except DamagedRunError as error:
                health.damaged[index] = str(error)
        return health

    def read_rollouts(self, index: int) -> pd.DataFrame:
        return tables.read_table(self.shard(index)[0] / ROLLOUTS)

    def read_prompts(self, *, screened: bool = True) -> pd.DataFrame:
        """Check the inputs, and read the prompts in the order of the plan.

        Once ``screened``, states that did not pass are left out, and the others have their shard.
        """
        open_shards = self.manifest.open_shards if screened else []
        with commits.advising(REPAIR):
            commits.check(*self.inputs)
            prompts = tables.read_table(self.inputs[0] / PROMPTS)
            if not open_shards:
                return prompts
            passed = self.read_passed()
        planned = prompts["shard"]
        shard = planned.mask(planned.isin(open_shards), prompts["state"].map(passed))
        kept = prompts.assign(shard=shard).dropna(subset="shard")
        return kept.astype({"shard": planned.dtype}).reset_index(drop=True)

    def read_states(self) -> dict[str, State]:
        """The states by id. Call `read_prompts` first, which checks their file too."""
        with (self.inputs[0] / STATES).open(encoding="utf-8") as lines:
            return tables.states_of(lines)

    def read_passed(self) -> dict[str, int]:
        """The shard of each state that passed the screening."""
        record = commits.read_sealed(self.path / _PASSED)
        if record["owner"] != self.identity:
            raise DamagedRunError(f"{self.path / _PASSED} belongs to another run")
        return dict(record["shards"])

    def write_passed(self, shards: dict[str, int]) -> None:
        record = commits.sealed({"owner": self.identity, "shards": shards})
        store_files(self.path, {_PASSED: record})
