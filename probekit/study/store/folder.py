"""A study's folder: its manifest, and the shards that the manifest plans."""

from dataclasses import dataclass
from pathlib import Path

from probekit.core.errors import DamagedRunError
from probekit.core.records import Json
from probekit.store import commits
from probekit.store.folder import MANIFEST, Folder, store_files
from probekit.study.store.manifest import Manifest


@dataclass(frozen=True)
class Health:
    """The state of a run's shards."""

    committed: dict[int, Json]
    missing: list[int]
    damaged: dict[int, str]


class RunFolder(Folder[Manifest]):
    """A study's folder, which is filled one shard of rollouts at a time."""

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
