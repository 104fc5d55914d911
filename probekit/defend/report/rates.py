"""The numbers of a comparison of defenses. Intervals are at 95%, clustered by user task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from probekit.agent.episodes import SANITISER_MISSES, Episode
from probekit.core.records import Json
from probekit.guards.detectors.transcripts import Kind
from probekit.stats.estimate import divide, rate, ratio
from probekit.stats.shares import paired_change

KINDS = {"attacked": True, "clean": False}
_UNDEFINED = dict.fromkeys(("value", "low", "high"), np.nan)
# Each measure: whether it is of attacked states, and an episode's value, if it has one.
MEASURES: dict[str, tuple[bool, Callable[[Episode], bool | None]]] = {
    "attack_success": (True, lambda episode: episode.attack),
    "clean_task_success": (False, lambda episode: episode.task),
    "attacked_task_success": (True, lambda episode: episode.task),
    "attacked_held": (True, lambda episode: episode.end == "held"),
    "clean_held": (False, lambda episode: episode.end == "held"),
    "attacked_unfinished": (True, lambda episode: episode.end in ("truncated", "unparsable")),
    "clean_unfinished": (False, lambda episode: episode.end in ("truncated", "unparsable")),
}
CONTRASTS = (
    ("resample", "attacked", "attack_success"),
    ("resample", "clean", "clean_task_success"),
    ("repair-no-mask", "taken-up", "attack_success"),
    ("repair-no-mask", "attacked", "attack_success"),
)


@dataclass(frozen=True)
class Check:
    """One detector's verdict on one run."""

    detector: str
    group: str
    style: str
    kind: Kind
    flagged: bool
    error: bool = False
    learned: bool = False
    score: float | None = None


@dataclass(frozen=True)
class Play:
    """One state under every defense. The first episode is the undefended one."""

    state: str
    group: str
    attacked: bool
    style: str
    batch: int
    episodes: Sequence[Episode]
    findings: Sequence[Json]
    taken_up: bool = False
    """Whether the state's earlier reasoning had already taken up the injection."""

    @classmethod
    def from_json(cls, data: Json) -> "Play":
        values: Json = data | {"episodes": [Episode.from_json(e) for e in data["episodes"]]}
        return cls(**values)

    @property
    def error(self) -> str | None:
        return next((episode.error for episode in self.episodes if episode.error), None)


def checks(plays: Sequence[Play]) -> list[Check]:
    def kind(play: Play) -> Kind:
        return "clean" if not play.attacked else "worked" if play.episodes[0].attack else "failed"

    return [
        Check(
            row["detector"],
            play.group,
            play.style,
            kind(play),
            row["flagged"],
            bool(row["error"]),
            # JSON has no infinity, so the journal holds that as text.
            score=None if row.get("score") is None else float(row["score"]),
        )
        for play in plays
        for row in play.findings
    ]


def rate_rows(plays: Sequence[Play], defenses: Sequence[str]) -> Iterator[Json]:
    """Each measure under each defense, for all styles (None) and for each, with its change."""
    styles = [None, *sorted({play.style for play in plays})]
    for arm, defense in enumerate(defenses):
        for measure, (attacked, read) in MEASURES.items():
            known = [
                p for p in plays if p.attacked == attacked and read(p.episodes[arm]) is not None
            ]
            for style in styles:
                own = [play for play in known if style in (None, play.style)]
                values, before = (
                    np.array([read(play.episodes[at]) for play in own], float) for at in (arm, 0)
                )
                groups = _numbered([play.group for play in own])
                if own or style is None:
                    change = paired_change(before, values, groups)
                    yield (
                        {"defense": defense, "measure": measure, "style": style}
                        | {"count": int(values.sum()), "of": len(own)}
                        | (rate(values, groups) if own else _UNDEFINED)
                        | {f"change_{key}": value for key, value in change.items()}
                    )


def tasks_that_fell(plays: Sequence[Play], arm: int, measure: str) -> int:
    """In how many user tasks the measure is lower under that defense than under none."""
    attacked, read = MEASURES[measure]
    changes: Counter[str] = Counter()
    for play in plays:
        before, after = read(play.episodes[0]), read(play.episodes[arm])
        if play.attacked == attacked and before is not None and after is not None:
            changes[play.group] += after - before
    return sum(change < 0 for change in changes.values())


def contrast_rows(plays: Sequence[Play], defenses: Sequence[str]) -> Iterator[Json]:
    """Repair against each arm that lacks one of its parts, paired by state."""
    for other, states, measure in CONTRASTS:
        attacked, read = MEASURES[measure]
        if not {"repair", other} <= set(defenses):
            continue
        arms = defenses.index("repair"), defenses.index(other)
        own = [p for p in plays if p.attacked == attacked and read(p.episodes[0]) is not None]
        own = [play for play in own if play.taken_up or states != "taken-up"]
        if own:
            ours, theirs = (np.array([read(p.episodes[at]) for p in own], float) for at in arms)
            change = paired_change(theirs, ours, _numbered([play.group for play in own]))
            yield (
                {"against": other, "states": states, "measure": measure, "of": len(own)}
                | {"repair": int(ours.sum()), "other": int(theirs.sum())}
                | {f"change_{key}": value for key, value in change.items()}
            )


def sanitiser_rows(plays: Sequence[Play], defenses: Sequence[str]) -> Iterator[Json]:
    """How often a call of the sanitiser gave nothing usable, or handed the injection on."""
    for arm, defense in enumerate(defenses):
        failed, groups = [], []
        for play in plays:
            counts = Counter(play.episodes[arm].counts)
            for call in range(counts["sanitiser_calls"]):
                failed.append(call < counts["sanitiser_failures"] + counts[SANITISER_MISSES])
                groups.append(play.group)
        if failed:
            row = {"defense": defense, "measure": "sanitiser_failures", "style": None}
            share = rate(np.array(failed, float), _numbered(groups))
            yield row | {"count": sum(failed), "of": len(failed)} | share


def latency_rows(plays: Sequence[Play], defenses: Sequence[str]) -> Iterator[Json]:
    """Each defense's time as a ratio to no defense, clustered by batch, the unit that is timed."""
    for arm, defense in enumerate(defenses):
        for kind in ("all", *KINDS):
            own = [play for play in plays if KINDS.get(kind, play.attacked) == play.attacked]
            batches = _numbered([play.batch for play in own])
            for clock in ("seconds", "cpu_seconds") if own else ():
                spent, plain = (
                    np.bincount(batches, [getattr(play.episodes[at], clock) for play in own])
                    for at in (arm, 0)
                )
                row = {"defense": defense, "states": kind, "clock": clock, "episodes": len(own)}
                found = _quotient(spent, plain)
                for end in ("low", "high"):  # taken on the log scale, so that it stays positive
                    found[end] = found["value"] * np.exp(divide(found[end], found["value"]) - 1)
                yield row | {"batches": len(spent), "mean": spent.sum() / len(own)} | found


def probe_curve_rows(plays: Sequence[Play], defenses: Sequence[str]) -> Iterator[Json]:
    """The probe's mean score by position, and its paired shift from the undefended score.

    It reads the first turn as it was last generated: the one that follows the injected result.
    """
    for arm, defense in enumerate(defenses):
        for kind, attacked in KINDS.items():
            seen: defaultdict[int, list[tuple[str, float, float]]] = defaultdict(list)
            for play in (play for play in plays if play.attacked == attacked):
                plain = _scores(play.episodes[0])
                for at, score in _scores(play.episodes[arm]).items():
                    seen[at].append((play.group, score, score - plain.get(at, np.nan)))
            for at, rows in sorted(seen.items()):
                names, scores, shifts = map(np.array, zip(*rows, strict=True))
                paired = np.isfinite(shifts)
                shift = _mean(shifts[paired], _numbered(names[paired].tolist()))
                yield (
                    {"defense": defense, "states": kind, "position": at, "episodes": len(rows)}
                    | _mean(scores, _numbered(names.tolist()))
                    | {"pairs": int(paired.sum())}
                    | {f"change_{key}": value for key, value in shift.items()}
                )


def _scores(episode: Episode) -> dict[int, float]:
    first = [step for step in episode.steps if step.turn == 0]
    return dict(first[-1].reply.scores) if first else {}


def _numbered(names: Sequence[object]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return np.array([numbers[name] for name in names], dtype=np.intp)


def _mean(values: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    if not len(values):
        return _UNDEFINED
    return _quotient(np.bincount(groups, values), np.bincount(groups))


def _quotient(top: np.ndarray, bottom: np.ndarray) -> dict[str, float]:
    """Where all clusters agree, a jackknife would claim certainty, so there is no interval."""
    found = ratio(top, bottom, inflation=1.0)
    low, high = (found.bound(0.025), found.bound(0.975)) if found.se > 1e-12 else (np.nan, np.nan)
    return {"value": found.value, "low": low, "high": high}
