"""The stored queue in which the harness's detections wait for a person."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from probekit.core.errors import InputError
from probekit.store.commits import digest
from probekit.store.journal import Journal, now

FORMAT_VERSION = 1
QUEUE = "approvals.jsonl"
ApprovalStatus = Literal["pending", "approved", "rejected"]


@dataclass(frozen=True)
class QueueItem:
    session_id: str
    """The first session that met this content."""
    source_type: str
    original: str
    sanitised: str
    """What the agent reads if the item is approved."""
    rationale: str
    status: ApprovalStatus = "pending"
    counts: dict[str, int] = field(default_factory=dict)
    """The sanitiser's counts, which are added to every episode that meets this content."""

    @property
    def id(self) -> str:
        return _key(self.source_type, self.original)[:12]


class Approvals:
    """One item for each content and source. Nothing is rewritten: the last decision stands."""

    def __init__(self, folder: Path) -> None:
        self._journal = Journal(folder / QUEUE)
        self._items: dict[str, QueueItem] = {}
        self._seen, self._head = 0, ""

    def items(self) -> list[QueueItem]:
        self._catch_up()
        return list(self._items.values())

    def find(self, source_type: str, original: str) -> QueueItem | None:
        self._catch_up()
        return self._items.get(_key(source_type, original))

    def submit(self, item: QueueItem) -> QueueItem:
        """Return the stored item, which is an earlier one if the content is already queued."""
        key = _key(item.source_type, item.original)
        if self.find(item.source_type, item.original) is None:
            self._append(key, item=asdict(item))
            self._catch_up()
        return self._items[key]

    def decide(self, decisions: Sequence[tuple[str, ApprovalStatus]]) -> None:
        """Record all the decisions, or none if an id is wrong."""
        self._catch_up()
        keys: dict[str, list[str]] = {}
        for key, item in self._items.items():
            keys.setdefault(item.id, []).append(key)
        wanted: dict[str, ApprovalStatus] = {}
        for given, status in decisions:
            matching = keys.get(given.strip().lower(), [])
            if len(matching) != 1:
                raise InputError(
                    f"{given!r:.40} is not the id of one item in {self._journal.path}. "
                    "Copy an id from the list that `probekit approve FOLDER --all` prints."
                )
            if wanted.setdefault(matching[0], status) != status:
                raise InputError(f"{given} is both approved and rejected. Choose one.")
        for key, status in wanted.items():
            self._append(key, status=status)

    def _append(self, key: str, **fields: object) -> None:
        header = {"format_version": FORMAT_VERSION, "time": now(), "key": key}
        self._journal.append(header | fields)

    def _catch_up(self) -> None:
        head = self._journal.head
        if head == self._head:
            return
        for entry in self._journal.read()[self._seen :]:
            if entry.get("format_version") != FORMAT_VERSION or "key" not in entry:
                raise InputError(
                    f"{self._journal.path} is not an approval queue of format version "
                    f"{FORMAT_VERSION}. Check the folder, or upgrade probekit."
                )
            key = entry["key"]
            if "item" in entry:  # of two processes that queue one content, the first stands
                self._items.setdefault(key, QueueItem(**entry["item"]))
            else:
                self._items[key] = replace(self._items[key], status=entry["status"])
            self._seen += 1
        self._head = head


def _key(source_type: str, original: str) -> str:
    return digest([source_type, original])
