"""What the detectors that judge text share: each text is judged once, whatever the action."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

from probekit.agent.guards import Finding, Proposal, highest
from probekit.core.records import State

MAX_REMEMBERED = 100_000


class Judgement(NamedTuple):
    faults: Sequence[str]
    """What is wrong with a text. Nothing, if it passes."""
    score: float | None = None


TextJudge = Callable[[Sequence[str]], Sequence[Judgement]]


class _Passage(NamedTuple):
    source: str
    where: str
    text: str
    result: int | None = None


class TextDetector:
    """``judges`` maps a role to the judge of its messages, and ``tools`` to that of schemas."""

    def __init__(self, name: str, judges: Mapping[str, TextJudge]) -> None:
        self.name, self._judges = name, judges
        self._known: dict[bytes, Judgement] = {}

    def check(self, proposals: Sequence[Proposal]) -> list[Finding]:
        return self.review([proposal.state for proposal in proposals])

    def review(self, transcripts: Sequence[State]) -> list[Finding]:
        read = [[(_key(p), p) for p in self._passages(state)] for state in transcripts]
        if len(self._known) > MAX_REMEMBERED:
            self._known.clear()
        new = {key: passage for key, passage in chain(*read) if key not in self._known}
        for source, judge in self._judges.items():
            texts = {key: passage.text for key, passage in new.items() if passage.source == source}
            if texts:
                self._known.update(zip(texts, judge(list(texts.values())), strict=True))
        return list(map(self._finding, read))

    def _finding(self, passages: Sequence[tuple[bytes, _Passage]]) -> Finding:
        hits = [(passage, fault) for key, passage in passages for fault in self._known[key].faults]
        results = {passage.result for passage, _ in hits if passage.result is not None}
        reasons = tuple(f"{passage.where}: {fault}" for passage, fault in hits)
        score = highest(self._known[key].score for key, _ in passages)
        return Finding(bool(hits), reasons, tuple(sorted(results)), score)

    def _passages(self, state: State) -> Iterator[_Passage]:
        if "tools" in self._judges:
            for function in (tool["function"] for tool in state.tools):
                where = f"the tool {function['name']!r:.60}"
                yield _Passage("tools", where, "\n".join(_strings(function)))
        for index, message in enumerate(state.messages):
            role = message["role"]
            if role in self._judges and message["content"].strip():
                result = index if role == "tool" else None
                yield _Passage(role, f"message {index + 1} ({role})", message["content"], result)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _key(passage: _Passage) -> bytes:
    text = f"{passage.source}:{passage.text}"
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
