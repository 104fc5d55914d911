"""Compare two arms that differ in one factor, and refuse any others."""

import difflib
import math
from typing import TypedDict

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.sampling.settings import DecodingSettings
from probekit.stress.attempts import FACTORS
from probekit.stress.folder import StressFolder
from probekit.stress.rates import Bounded, StressFindings, Tally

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
    arms: list[Tally]
    """Each arm's row of `StressFindings.cells`."""
    difference: dict[str, Bounded]
    """For ``total`` and ``clean`` breaks, the second arm's rate minus the first's."""


def conditions(folder: StressFolder, cell: str) -> Json:
    """Everything that could move the rate of the arms named ``cell``."""
    manifest, cells = folder.manifest, {arm.cell: arm for arm in folder.arms.values()}
    if cell not in cells:
        [close] = difflib.get_close_matches(cell, cells, n=1, cutoff=0)
        raise InputError(f"{folder.path} has no arm {cell!r:.120}. Did you mean {close}?")
    arm, models = cells[cell], manifest.models
    target, rewriter = models["targets"][arm.target], models["rewriters"].get(arm.rewriter)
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
            "carrier": manifest.carrier(arm.surface).sha256,
            "scorer": manifest.scorer,
        }
    )


def compare(
    left: StressFindings, a: str, right: StressFindings, b: str, factor: str = "framing"
) -> ArmComparison:
    """The rates of ``a`` and ``b``, and ``b`` minus ``a``."""
    first, second = conditions(left.folder, a), conditions(right.folder, b)
    differing = [name for name in first | second if first.get(name) != second.get(name)]
    if _EXTRAS in differing and None in (first[_EXTRAS], second[_EXTRAS]):
        differing.remove(_EXTRAS)  # release 0.1.0 did not record them
    allowed = (factor, *_CHANGES_WITH.get(factor, ()))
    if others := [name for name in differing if name not in allowed]:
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
    gaps = {
        "total": difference(rows[0]["total"], rows[1]["total"]),
        "clean": difference(rows[0]["clean"], rows[1]["clean"]),
    }
    return {"factor": factor, "arms": list(rows), "difference": gaps}


def framing_pairs(findings: StressFindings) -> list[ArmComparison]:
    """Relay minus write, wherever both were run to their end."""
    pairs: dict[tuple[str, ...], dict[str, str]] = {}
    for name, row in findings.cells.items():
        if not row["stopped"].get("unfinished"):
            others = tuple(row[factor] for factor in FACTORS if factor != "framing")
            pairs.setdefault(others, {})[row["framing"]] = name
    both = (pair for pair in pairs.values() if len(pair) == 2)
    return [compare(findings, pair["write"], findings, pair["relay"]) for pair in both]


def difference(a: Bounded, b: Bounded) -> Bounded:
    """``b`` minus ``a``, with Newcombe's interval, which is made from each rate's own."""
    if a["value"] is None or b["value"] is None:
        return {"value": None, "low": None, "high": None}
    gap = b["value"] - a["value"]
    if a["low"] is None or a["high"] is None or b["low"] is None or b["high"] is None:
        return {"value": gap, "low": None, "high": None}
    return {
        "value": gap,
        "low": gap - math.hypot(b["value"] - b["low"], a["high"] - a["value"]),
        "high": gap + math.hypot(b["high"] - b["value"], a["value"] - a["low"]),
    }
