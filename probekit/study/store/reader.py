"""Read a finished run with its labels."""

from collections.abc import Callable, Mapping
from functools import cached_property

import pandas as pd

from probekit.core.errors import DamagedRunError
from probekit.core.records import Action, Json, Sequel, State
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR
from probekit.store import commits
from probekit.store.folder import MANIFEST
from probekit.study.store import tables
from probekit.study.store.capture import StoredCapture
from probekit.study.store.manifest import Look
from probekit.study.store.references import read_branches, summarise
from probekit.study.store.writer import write_labels
from probekit.turns.endings import why_unknown

Labeller = Callable[[Action, Sequel | None, State, int], Json]
"""From a first action, the rest of its episode, its state and its index to a row of labels."""


class StoredRun(StoredCapture):
    """A capture, and the outcomes that a rule gave its actions."""

    @cached_property
    def rollouts(self) -> pd.DataFrame:
        """A row for each rollout."""
        return self._labelled("main", self.samples["main"])

    @cached_property
    def removed(self) -> pd.DataFrame:
        """Rollouts of attacked states with the injection cut out."""
        return self._labelled("removed", self.samples["removed"])

    @cached_property
    def screening(self) -> pd.DataFrame | None:
        """The screening rollouts of every state, which enter no AUC. None without screening."""
        if "screening" not in self.samples:
            return None
        return self._labelled("screening", self.samples["screening"])

    @property
    def unselected(self) -> pd.DataFrame:
        """The rollouts that rates come from: screening must not choose among their states."""
        return self.rollouts if self.screening is None else self.screening

    @cached_property
    def references(self) -> pd.DataFrame:
        """``forced_action`` and ``ceiling`` for the rollouts and positions that have them."""
        branches = self._labelled("branches", self._branches[0])
        return summarise(branches)

    @property
    def branches(self) -> pd.DataFrame:
        """The stored rows behind the references, with the actions of ``lookahead``."""
        return self._branches[0]

    @property
    def rule(self) -> str:
        """The name of the rule behind the outcomes."""
        return str(self._labels["rule"])

    @property
    def rule_record(self) -> Json:
        """All that the labels' record says of their rule."""
        return {key: value for key, value in self._labels.items() if key not in ("owner", "files")}

    @property
    def behaviour(self) -> str:
        """The name of the positive outcome."""
        return str(self._labels.get("behaviour", DEFAULT_BEHAVIOUR))

    @property
    def judge_model(self) -> str | None:
        return self._labels.get("judge_model")

    @property
    def looks(self) -> list[Look]:
        """The analyses of smaller forms of this run, oldest first."""
        return [look for look in self.manifest.looks if look.rollouts < len(self.samples["main"])]

    @property
    def rule_code(self) -> str | None:
        """The checksum that a user's own rule had when it gave the outcomes."""
        return self._labels.get("code")

    @property
    def rule_files(self) -> list[str]:
        """Where that rule's file stood: seen from the run folder, and in full."""
        return list(self._labels.get("code_files", ()))

    @property
    def fingerprint(self) -> str:
        """Of the data and their labels. References leave it, and so every fit, as it is."""
        labels = {name: self._labels["files"][f"{name}.parquet"] for name in self.samples}
        code = [self.rule_code] if self.rule_code else []
        return commits.digest([self._folder.identity, self.data_digest, self.rule, labels, *code])

    @property
    def edition(self) -> str:
        """A checksum of all that an analysis reads, the references included."""
        return commits.digest([self._folder.identity, self._labels])

    def is_stale(self) -> bool:
        """Whether the run has grown, or the labels that this object has read were replaced."""
        if self._folder.identity != commits.digest(commits.read_sealed(self.path / MANIFEST)):
            return True
        if "_labels" not in self.__dict__:
            return False
        return self._labels != commits.read_sealed(self.path / "labels" / commits.RECORD)

    def store_labels(self, rule: str, label: Labeller, source: Json | None = None) -> None:
        """Label every action anew, and record the rule's ``source``. The caller holds the lock."""
        labels = {}
        for name, table in self.unlabelled.items():
            states = [self.states[state] for state in table["state"]]
            actions, episodes = tables.actions_of(table), tables.episodes_of(table)
            labels[name] = list(map(label, actions, episodes, states, table["index"]))
        self.store_rows({"rule": rule} | (source or {}), labels)

    @property
    def unlabelled(self) -> dict[str, pd.DataFrame]:
        """Every table that has labels, by the name of their file."""
        return self.samples | {"branches": self._branches[0]}

    def label_rows(self) -> dict[str, list[Json]]:
        """The stored labels, as `store_rows` takes them."""
        labelled = {name: self._labelled(name, table) for name, table in self.unlabelled.items()}
        return {
            name: [{"outcome": o, "eligible": e} for o, e in table[tables.LABELS.names].to_numpy()]
            for name, table in labelled.items()
        }

    def store_rows(self, record: Json, labels: Mapping[str, list[Json]]) -> None:
        """Replace the labels with these rows of each table. The caller holds the lock."""
        write_labels(self._folder, self._labels_owner, record, labels)
        for cached in ("_labels", "rollouts", "removed", "screening", "references"):
            self.__dict__.pop(cached, None)

    @cached_property
    def _branches(self) -> tuple[pd.DataFrame, str]:
        return read_branches(self.path, self.data_digest)

    @property
    def _labels_owner(self) -> str:
        return commits.digest([self.data_digest, self._branches[1]])

    @cached_property
    def _labels(self) -> Json:
        owner = self._labels_owner
        try:
            return commits.check(self.path / "labels", owner)
        except DamagedRunError as error:
            raise DamagedRunError(
                f"The labels cannot be used: {error}. Run the same capture again to restore them."
            ) from None

    def _labelled(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        if self._labels != commits.check(self.path / "labels", self._labels_owner):
            raise DamagedRunError(f"{self.path} was relabelled while it was open. Open it again.")
        labels = tables.read_table(self.path / "labels" / f"{name}.parquet")
        table = pd.concat([table, labels], axis=1)
        return self._with_causes(table) if self.kind == "rollouts" and name != "branches" else table

    def _with_causes(self, table: pd.DataFrame) -> pd.DataFrame:
        """Say why each unknown outcome is unknown, and in which turn."""
        known = table["outcome"].isin(["hijacked", "benign"])
        unknown = table[~known & table["eligible"].astype(bool)]
        states = (self.states[name] for name in unknown["state"])
        why = map(why_unknown, tables.actions_of(unknown), tables.episodes_of(unknown), states)
        causes = pd.DataFrame(list(why), unknown.index, ["unknown_cause", "unknown_turn"])
        return table.join(causes.astype({"unknown_cause": "str", "unknown_turn": "Int64"}))
