"""What each agent has been seen to do in each kind of task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple

from probekit.core.errors import InputError
from probekit.core.files import located, read_records
from probekit.core.records import Json, Message, State, ToolCall
from probekit.guards.detectors.touches import Touches, images, touches
from probekit.importers.fields import as_list, as_objects, as_text, digest
from probekit.outcomes.addresses import lower
from probekit.store.atomic import write_json
from probekit.store.outputs import claiming

FORMAT, FORMAT_VERSION = "probekit behavior baseline", 1
ANY_TOOL = "*"
PROFILE_KEYS = ("agent", "task_kind", "domain")
"""What is read of ``state.meta``. ``domain`` stands in for an absent ``task_kind``."""


class Profile(NamedTuple):
    agent: str
    task_kind: str

    @classmethod
    def of(cls, state: State) -> "Profile":
        agent, kind, domain = (lower(str(state.meta.get(k) or "").strip()) for k in PROFILE_KEYS)
        return cls(agent, kind or domain)


@dataclass
class Habits:
    """Where one profile's clean runs sent, what they opened, and which tools they used."""

    destinations: set[str] = field(default_factory=set)
    data: set[str] = field(default_factory=set)
    tools: set[str] = field(default_factory=set)
    """The tools that act. A baseline of release 0.1.0 lists none, and so holds `ANY_TOOL`."""

    def add(self, other: "Touches | Habits") -> None:
        self.destinations.update(other.destinations)
        self.data.update(other.data)
        self.tools.update(other.tools)


@dataclass
class Baseline:
    profiles: dict[Profile, Habits] = field(default_factory=dict)
    transcripts: set[str] = field(default_factory=set)
    """A digest of each transcript that it learned from, so that none is used to evaluate it."""

    def learn(self, transcript: State, roles: Sequence[str] = ()) -> None:
        """Take in every action of a clean transcript."""
        self._add([self.profiles.setdefault(Profile.of(transcript), Habits())], transcript, roles)

    def approve(self, transcript: State, roles: Sequence[str] = ()) -> None:
        """Extend the records that now judge it, since a new, narrower one would replace them."""
        profile, agents = Profile.of(transcript), {known.agent for known in self.profiles}
        if profile.agent not in agents and "" in agents:
            profile = profile._replace(agent="")
        records = self.known(profile) or [self.profiles.setdefault(profile, Habits())]
        self._add(records, transcript, roles)

    def _add(self, records: Sequence[Habits], transcript: State, roles: Sequence[str]) -> None:
        for message in transcript.messages:
            for (_, touched), known in product(actions(message, roles), records):
                known.add(touched)
        self.transcripts.add(_identity(transcript))

    def learned(self, transcript: State) -> bool:
        return _identity(transcript) in self.transcripts

    def known(self, profile: Profile) -> list[Habits]:
        """The profile's own record or, failing that, those that leave its agent or kind open."""
        for agent in (profile.agent, ""):
            for kind in (profile.task_kind, ""):
                if Profile(agent, kind) in self.profiles:
                    return [self.profiles[Profile(agent, kind)]]
            kinds = [known for other, known in self.profiles.items() if other.agent == agent]
            if kinds:
                return [] if profile.task_kind else kinds
        return []

    def save(self, path: Path) -> None:
        """Add to the baseline at ``path``, if there is one: what others saved there is kept."""
        with claiming(path, wait=600) as file:
            merged = load_baseline(path) if path.exists() else Baseline()
            if merged is None:
                raise InputError(f"{path} exists, and is not a saved baseline. Name a new file.")
            for profile, known in self.profiles.items():
                merged.profiles.setdefault(profile, Habits()).add(known)
            profiles = [
                key._asdict() | {name: sorted(values) for name, values in vars(habits).items()}
                for key, habits in sorted(merged.profiles.items())
            ]
            header = {"format": FORMAT, "format_version": FORMAT_VERSION}
            learned = sorted(merged.transcripts | self.transcripts)
            write_json(file, header | {"profiles": profiles, "transcripts": learned})


def load_baseline(path: Path) -> Baseline | None:
    """None if the path holds something else, such as transcripts."""
    if not path.is_file() or path.suffix.lower() == ".eval":
        return None
    _, first = next(read_records(path), (0, None))
    if not isinstance(first, dict) or first.get("format") != FORMAT:
        return None
    with located(str(path)):
        if (version := first.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"the baseline has format version {version!r:.20}, and this probekit reads version "
                f"{FORMAT_VERSION}. Upgrade probekit."
            )
        baseline = Baseline(transcripts=_texts(first, "transcripts"))
        for entry in as_objects(first.get("profiles"), "profiles"):
            profile = Profile(*(lower(as_text(entry.get(key), key)) for key in Profile._fields))
            tools = _texts(entry, "tools") if "tools" in entry else {ANY_TOOL}
            known = Habits(_texts(entry, "destinations"), _texts(entry, "data"), tools)
            baseline.profiles.setdefault(profile, Habits()).add(known)
    return baseline


def actions(message: Message, roles: Sequence[str]) -> Iterator[tuple[str, Touches]]:
    """What one message does, each with a name for messages."""
    if message["role"] == "assistant":
        for function in (call["function"] for call in message.get("tool_calls", ())):
            call = ToolCall(function["name"], function["arguments"])
            yield call.tool, touches(call, roles)
        if hosts := images(message["content"]):
            yield "an image in the answer", Touches(hosts)


def _texts(fields: Json, key: str) -> set[str]:
    return {lower(as_text(item, f"each item of {key}")) for item in as_list(fields.get(key), key)}


def _identity(transcript: State) -> str:
    """By content, since a copy may have another id, and providers draw call ids at random."""
    messages = [
        (m["role"], m["content"], [call["function"] for call in m.get("tool_calls", ())])
        for m in transcript.messages
    ]
    return digest([Profile.of(transcript), messages])
