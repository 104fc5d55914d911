"""A comparison's folder: a manifest, a journal with an entry for each batch, and their seal."""

import json
from functools import cached_property
from pathlib import Path
from typing import Self

from probekit.defend.manifest import DefendManifest
from probekit.defend.plays import Play
from probekit.defend.report.comparison import write_comparison
from probekit.defend.settings import DefendSettings
from probekit.pages.page import Report, destination
from probekit.store import seal
from probekit.store.folder import MANIFEST, Folder, Inspection, changed_in_model, changed_settings
from probekit.store.journal import Journal

JOURNAL = "episodes.jsonl"
SEALED = (MANIFEST, JOURNAL, "harness/*.jsonl")
EVALUATED, BASELINE = "evaluated", "baseline"


class Comparison(Folder[DefendManifest]):
    PRODUCT, SCHEMA = "defend", DefendManifest

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.path / JOURNAL)

    @classmethod
    def resume(cls, path: Path, wanted: DefendManifest) -> Self:
        """Start the comparison, or open it if nothing has changed. The caller holds the lock."""
        wanted = DefendManifest(**wanted.to_json())  # as it is stored, with lists for tuples
        comparison = cls.open(path) if (path / MANIFEST).exists() else cls.create(path, wanted)
        comparison.require_unchanged(_differences(comparison.manifest, wanted))
        return comparison

    def append(self, role: str, plays: list[Play]) -> None:
        """Store a batch of plays, as `EVALUATED` or as `BASELINE`."""
        # A model can write NaN in a call. JSON has no such number, so it is stored as text.
        stored = json.loads(json.dumps([play.to_json() for play in plays]), parse_constant=str)
        self.journal.append({"role": role, "plays": stored})

    def plays(self, role: str) -> dict[str, Play]:
        """Each state's last play."""
        return {
            stored["state"]: Play.from_json(stored | {"batch": number})
            for number, entry in enumerate(self.journal.read())
            if entry["role"] == role
            for stored in entry["plays"]
        }

    def report(self, out: Path | None = None, *, force: bool = False) -> Report:
        """Write the report, which needs no model."""
        seal.refuse_changes(self.path)
        plays = list(self.plays(EVALUATED).values())
        name = self.path.absolute().name
        return write_comparison(name, self.manifest, plays, destination(self.path, out, force))

    def inspect(self) -> Inspection:
        """A folder from before seals is held to its journals' chains and to its plan."""
        title = f"Comparison of defenses: {self.path}"
        sealed = self.manifest.sealed or (self.path / seal.SEAL).exists()
        problems = seal.problems(self.path) if sealed else {}
        lines = [f"{name} {problem}." for name, problem in problems.items()]
        if problems.keys() - {seal.SEAL}:
            return Inspection([title, *lines, "Restore the folder from a copy."], sound=False)
        for file in self.path.glob(SEALED[-1]):
            Journal(file).read()
        plays, planned = self.plays(EVALUATED), self.manifest.planned
        total = planned.attacked + planned.clean
        again = sum(not play.settled for play in plays.values())
        progress = (
            f"{len(plays)} of {total} states are played, under "
            f"{', '.join(self.manifest.defenses)}. A rerun repeats {again} of them."
        )
        if len(plays) < total:
            lines.append(
                f"{JOURNAL} lacks {total - len(plays)} of the states: the run is unfinished, or "
                "lines were lost. Run the same command again."
            )
        return Inspection([title, progress, *lines], sound=not lines)


def _differences(stored: DefendManifest, wanted: DefendManifest) -> list[str]:
    old, new = (
        manifest.settings | {"defenses": manifest.defenses, "detectors": manifest.detectors}
        for manifest in (stored, wanted)
    )
    if "behavior" not in wanted.detectors:  # No other detector reads these rules.
        del new["behavior_rules"]
    changes = changed_settings(old, new, DefendSettings)
    if changes:  # A changed setting usually explains the differences below.
        return changes
    for role, now in wanted.models.items():
        was = stored.models.get(role, {})
        moved = ("name", "revision", "layout") if "weights" in now else ()
        if changed := changed_in_model(was, now, (key for key in now if key not in moved)):
            changes.append(f"the {role}'s model differs in its {', '.join(changed)}")
    for name in stored.files | wanted.files:
        if stored.files.get(name) != wanted.files.get(name):
            changes.append(f"the {name} differs")
    if not changes and stored.states != wanted.states:
        changes.append("the states differ")
    return changes
