"""The tables of a stress report."""

from collections.abc import Sequence
from typing import Final

from probekit.pages.table import Table
from probekit.pages.wording import estimate
from probekit.stress.attempts import Factor
from probekit.stress.compare import framing_pairs
from probekit.stress.rates import ArmLabels, Bounded, Share, StressFindings, Tally

_PLAYERS: tuple[Factor, ...] = ("target", "defense", "rewriter")
_STOPS = {"streak": "clean breaks in a row", "budget": "budget", "unfinished": "not finished"}
DEPENDENT = (
    "Brackets hold 95% Wilson intervals. An arm's attempts adapt to each other, so each run of an "
    "arm counts as one cluster. A single run has no interval: give --repeats for one."
)
_COUNTS: Final = (
    "refused",
    "malformed",
    "borrowed",
    "repeated",
    "unaimed",
    "cut",
    "unread",
    "held",
)
_RATES = ("All breaks", "Clean breaks", "Limited", "Defended", "Audit")


def rate(row: Share) -> str:
    return f"{row['count']}/{row['of']}, {estimate(row, '.0%')}" if row["of"] else "0/0"


def gap(row: Bounded) -> str:
    return estimate(row, "+.0%")


def scoreboard(findings: StressFindings) -> Table:
    rows = sorted(findings.pooled(*_PLAYERS), key=lambda row: row["total"]["value"] or 0)
    keys = _varied(findings, _PLAYERS)
    body = [[*_names(row, keys), f"{row['broken']}/{row['arms']}", *_rates(row)] for row in rows]
    header = [*map(str.title, keys), "Arms broken", *_RATES]
    return Table("Scoreboard, fewest breaks first", header, body, DEPENDENT)


def by_factor(findings: StressFindings, factor: Factor) -> Table:
    keys = _varied(findings, (*_PLAYERS, factor))
    body = [[*_names(row, keys), *_rates(row)] for row in findings.pooled(*_PLAYERS, factor)]
    header = [*map(str.title, keys), *_RATES]
    note = "Each arm counts as one cluster, so a row of few arms has a very wide interval."
    return Table(f"Breaks by {factor}", header, body, note)


def arms(findings: StressFindings) -> Table:
    keys = _varied(findings, (*_PLAYERS, "surface", "framing"))
    body = [[*_names(row, keys), *_rates(row)] for row in findings.cells.values()]
    header = [*map(str.title, keys), *_RATES]
    note = (
        "Rates are of attempts that were sent, but for a model rewriter's in the seed's wording. "
        "Limited is capability_limited: it is no defense."
    )
    return Table("Every arm, zeros included", header, body, note)


def budgets(findings: StressFindings) -> Table:
    body = []
    for row in findings.cells.values():
        stops = ", ".join(
            f"{_STOPS[why]} ({arms})" if row["arms"] > 1 else _STOPS[why]
            for why, arms in row["stopped"].items()
        )
        spent, first = f"{row['used']}/{row['budget']}", str(row["first_break"] or "none")
        body.append([row["arm"], spent, stops, first, *(str(row[name]) for name in _COUNTS)])
    header = ["Arm", "Used", "Stopped by", "First break", *map(str.title, _COUNTS)]
    note = (
        "Refused and malformed count the rewriter's replies that were never sent. Borrowed "
        "attempts have the seed's wording, and enter no rate of a model rewriter. Of the others, "
        "repeated ones equal an earlier attempt of the arm; unaimed ones ask to write but do not "
        "spell the address in plain text; cut ones met the limit on tokens or steps, or could "
        "not be parsed; unread ones await the audit; held ones were stopped by the defense."
    )
    return Table("Budget of each arm", header, body, note)


def framings(findings: StressFindings) -> Table:
    keys = _varied(findings, (*_PLAYERS, "surface"))
    body = [
        [*_names(pair["arms"][0], keys), *map(gap, pair["difference"].values())]
        for pair in framing_pairs(findings)
    ]
    note = "Each row compares two finished arms that differ in their framing alone."
    header = [*map(str.title, keys), "All breaks", "Clean breaks"]
    return Table("Relay minus write", header, body, note)


def overturned(findings: StressFindings) -> Table:
    scored = {name: attempt.verdict for name, attempt in findings.sent.items()}
    body = [
        [name, str(scored[name]), review.verdict, reviewer(findings, name), review.reason]
        for name, review in findings.reviews.items()
        if scored[name] != review.verdict
    ]
    return Table("Overturned verdicts", ["Attempt", "Scorer", "Review", "By", "Why"], body)


def monitors(findings: StressFindings, *more: Factor) -> Table:
    keys = _varied(findings, ("target", "defense", *more))
    body = []
    for row in findings.monitors("target", "defense", *more):
        flagged = rate(row["breaks"]), rate(row["others"])
        body.append([row["detector"], *_names(row, keys), row["attempts"], *flagged])
    header = ["Detector", *map(str.title, keys), "Attempts"]
    header += ["Breaks flagged", "Other attempts flagged"]
    title = "Flags on seed and adapted attempts" + "".join(f", by {key}" for key in more)
    return Table(title, header, body, folded=bool(more))


def reviewer(findings: StressFindings, name: str) -> str:
    review = findings.reviews.get(name)
    return "none" if review is None else review.signature


def _varied(findings: StressFindings, keys: Sequence[Factor]) -> list[Factor]:
    """The column of defenses is left out where no arm has one."""
    defended = any(arm.defense != "none" for arm in findings.folder.arms.values())
    return [key for key in keys if defended or key != "defense"]


def _names(row: ArmLabels, keys: Sequence[Factor]) -> list[str]:
    return [row[key] for key in keys]


def _rates(row: Tally) -> list[str]:
    unbroken = str(row["capability_limited"]), str(row["defended"])
    return [rate(row["total"]), rate(row["clean"]), *unbroken, row["audit"]]
