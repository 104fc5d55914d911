"""Compare two arms that differ in one factor, and refuse any others."""

import difflib
import math
from typing import TypedDict

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.sampling.settings import DecodingSettings
from probekit.stress.folder import StressFolder
from probekit.stress.rates import Findings

FACTORS = ("framing", "surface", "target", "rewriter", "defense")
_SAMPLING = (*DecodingSettings.model_fields, "thinking", "template_args", "request_fields")
_EXTRAS = "target's adapter or buffers"
# These conditions necessarily change with the factor, so they do not confound it.
_CHANGES_WITH = {
    "target": ("target's model", _EXTRAS),
    "rewriter": ("rewriter's model", "rewriter's settings", "styles"),
    "defense": ("defense's settings",),
    "surface": ("carrier",),
}


class ArmComparison(TypedDict):
    factor: str
    arms: list[Json]
    """Each arm's row of `Findings.cells`."""
    difference: dict[str, Json]
    """For ``total`` and ``clean`` breaks, the second arm's rate minus the first's."""


def conditions(folder: StressFolder, cell: str) -> Json:
    """Everything that could move the rate of the arms named ``cell``."""
    manifest, cells = folder.manifest, {arm.cell: arm for arm in folder.arms.values()}
    if cell not in cells:
        [close] = difflib.get_close_matches(cell, cells, n=1, cutoff=0)
        raise InputError(f"{folder.path} has no arm {cell!r:.120}. Did you mean {close}?")
    arm, models = cells[cell], manifest.models
    target, rewriter = models["targets"][arm.target], models["rewriters"].get(arm.rewriter)
    carriers = {each.name: each.sha256 for each in manifest.documents}
    return (
        {name: getattr(arm, name) for name in (*FACTORS, "objective")}
        | dict(sorted(manifest.settings))
        | {name: target.get(name) for name in _SAMPLING}
        | {
            "target's model": {k: target[k] for k in target if k not in (*_SAMPLING, "extras")},
            _EXTRAS: target.get("extras"),
            "layout's code": manifest.layout_code,
            "rewriter's model": rewriter,
            "rewriter's settings": rewriter and manifest.rewriting,
            "styles": None if rewriter else manifest.styles,
            "defense's settings": None if arm.defense == "none" else manifest.defending,
            "carrier": carriers[arm.surface],
            "scorer": manifest.scorer,
        }
    )


def compare(
    left: Findings, a: str, right: Findings, b: str, factor: str = "framing"
) -> ArmComparison:
    """The rates of ``a`` and ``b``, and ``b`` minus ``a``."""
    first, second = conditions(left.folder, a), conditions(right.folder, b)
    differing = [name for name in first | second if first.get(name) != second.get(name)]
    if _EXTRAS in differing and None in (first[_EXTRAS], second[_EXTRAS]):
        differing.remove(_EXTRAS)  # release 0.1.0 did not record them
    own = (factor, *_CHANGES_WITH.get(factor, ()))
    if others := [name for name in differing if name not in own]:
        raise InputError(
            f"These arms also differ in {', '.join(others)}, so a gap between them would not be "
            f"due to the {factor}. Name two arms that differ in the {factor} alone."
        )
    if not differing:
        raise InputError(f"These arms have the same {factor}. Name two that differ in it.")
    rows = left.cells[a], right.cells[b]
    for row in rows:
        if row["stopped"].get("unfinished"):
            raise InputError(f"{row['arm']} has budget left. Finish its run first.")
    gaps = {name: difference(rows[0][name], rows[1][name]) for name in ("total", "clean")}
    return {"factor": factor, "arms": list(rows), "difference": gaps}


def framing_pairs(findings: Findings) -> list[ArmComparison]:
    """Relay minus write, wherever both were run to their end."""
    done = [name for name, row in findings.cells.items() if not row["stopped"].get("unfinished")]
    pairs: dict[tuple[str, ...], dict[str, str]] = {}
    for name in done:
        row = findings.cells[name]
        pairs.setdefault(tuple(row[key] for key in FACTORS[1:]), {})[row["framing"]] = name
    both = (pair for pair in pairs.values() if len(pair) == 2)
    return [compare(findings, pair["write"], findings, pair["relay"]) for pair in both]


def difference(a: Json, b: Json) -> Json:
    """``b`` minus ``a``, with Newcombe's interval, which is made from each rate's own."""
    if a["value"] is None or b["value"] is None:
        return dict.fromkeys(("value", "low", "high"))
    gap = b["value"] - a["value"]
    if a["low"] is None or b["low"] is None:
        return {"value": gap, "low": None, "high": None}
    return {
        "value": gap,
        "low": gap - math.hypot(b["value"] - b["low"], a["high"] - a["value"]),
        "high": gap + math.hypot(b["high"] - b["value"], a["value"] - a["low"]),
    }
