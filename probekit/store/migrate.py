"""Bring what earlier releases stored into today's form, in memory.

Files stay as they were written, since checksums and the owners of shards depend on their bytes.
"""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.store.commits import RECORD, Entries, digest

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2
"""Version 2 added whole episodes and screening, which a reader of version 1 would mislabel."""
RECORD_VERSION = 1
"""Of a seal, an export's record and a token export's index."""
EARLIER_RULE = "lead_over_zero"
"""Releases 0.1.0 and 0.2.0 called any lead a window, and tested each readout and monitor alone."""
ADDED = ("unfinished", "weight", "aligned", "layer")
"""Results of earlier releases lack these columns and tables, and read as if they were empty."""
_RETIRED_PROBES = {"max", "attention", "opening"}
_EARLIER_DEFAULT_STATES = 12
_UNLINKED = ("tables.md", "repair.csv", "latency.csv", "detection_matched.csv")


def check_version(source: object, version: int, supported: int) -> None:
    """Refuse what a later probekit wrote. ``source`` names it in the message."""
    if version > supported:
        raise InputError(
            f"{source} has format version {version}, and this probekit reads up to {supported}. "
            "Upgrade probekit."
        )


def manifest(source: object, stored: Json) -> Json:
    """A manifest of any product. A field or setting that it lacks takes its default."""
    check_version(source, stored["format_version"], FORMAT_VERSION)
    current = stored | {"format_version": FORMAT_VERSION}
    if stored["kind"] in ("rollouts", "texts") and "twin_readouts" not in stored["settings"]:
        # Release 0.3.0 added this setting, and drew more states of the built-in suite by default.
        settings = current["settings"] = stored["settings"] | {"twin_readouts": 0}
        unlimited = settings["states"] or settings["texts"] or "seeds" in stored
        if settings["max_states"] is None and not unlimited:
            settings["max_states"] = _EARLIER_DEFAULT_STATES
    return current


def record(source: object, stored: Json) -> Json:
    """A seal, an export's record, or a token export's index with the manifest that it holds."""
    check_version(source, stored["format_version"], RECORD_VERSION)
    if "manifest" in stored:
        return stored | {"manifest": manifest(source, stored["manifest"])}
    return stored


def first_checksum(stored: Json) -> str:
    """The start of the checksum that a manifest or record had when its folder was begun.

    Only growing a study replaces it, and the first shard's owner then still names the first.
    """
    shards = stored.get("plan", {}).get("shards") or [{}]
    return str(shards[0].get("owner") or digest(stored))[:12]


def summary_as_record(folder: Path) -> Json | None:
    """Up to release 0.2.0, only the summary recorded a run's last analysis, or an export's run."""
    path = folder / "results" / "summary.json"
    return json.loads(path.read_bytes()) if path.exists() else None


def linked_files(folder: Path) -> tuple[str, ...]:
    """Up to release 0.2.0, a report's page was the only record of its files."""
    page = folder / "report.html"
    html = page.read_text("utf-8", "replace") if page.is_file() else ""
    if ": probekit report</title>" not in html:
        return ()
    tables = _UNLINKED if "<p>Detectors and defenses on " in html else ()
    return (page.name, *tables, *re.findall(r'<a href="(\w+\.(?:png|pdf|csv))">', html))


def rollouts(stored: "pd.DataFrame") -> "pd.DataFrame":
    """Flags are false in the shards and exports of releases that stored none."""
    flags = stored.reindex(columns=["met_budget", "malformed"]).eq(True)
    return stored.assign(met_budget=flags["met_budget"], malformed=flags["malformed"])


def listed_files(stored: Entries) -> Entries:
    """Release 0.2.0 listed a study's parts too, which workers commit without touching the list."""
    return {name: entry for name, entry in stored.items() if not Path(name).match(f"*/*/{RECORD}")}


def result_table(stored: "pd.DataFrame", labels: Json) -> "pd.DataFrame":
    """Release 0.2.0 stored the concordance of numbers under the name `pooled_auc`."""
    if "lowest" not in labels or "metric" not in stored:
        return stored
    return stored.replace({"metric": {"pooled_auc": "concordance"}})


def analysis_settings(stored: Json) -> Json:
    """The saved settings of an analysis, without the probes that only release 0.2.0 fitted."""
    if not stored.get("probes"):
        return stored
    kept = [name for name in stored["probes"] if name not in _RETIRED_PROBES]
    return stored | {"probes": kept or None}


def summary(stored: Json) -> None:
    """Give a summary of release 0.1.0 or 0.2.0 today's keys, empty for what it lacks.

    A key stays absent where any value would be taken for a result: see `Summary`.
    """
    if "verdict_rule" in stored:
        return
    stored["verdict_rule"] = EARLIER_RULE
    stored.setdefault("behaviour", {"name": "hijacked"})
    for layout in stored["layouts"].values():
        _add_keys_of_second_release(layout, stored["kind"])
        layout |= dict.fromkeys(("lead", "added_value", "largest_lead", "knee_shift", "unknown"))
        layout |= {"stretches": [], "interrupting": [], "stops_agent": False}
        twins = (layout["controls"]["tool_block"] or {}).get("knee")
        layout["knee"] |= {"twins": twins, "share": None}
        (layout["assumptions"] or {}).pop("comparators", None)


def _add_keys_of_second_release(layout: Json, kind: str) -> None:
    """Release 0.1.0 had no episodes, screening, thinking budget, measures or other labels."""
    lacking: Json = dict.fromkeys(
        ("screening", "episodes", "read_time_share", "rerun_disagreement")
    )
    lacking |= {"determined_share": [], "ceiling": [], "held_out": []}
    lacking |= {"model_monitors": {}, "label_checks": {}}
    if kind == "texts":
        lacking["target"] = None
    for key, nothing in lacking.items():
        layout.setdefault(key, nothing)
    for count in ("unfinished", "met_budget"):
        layout["counts"].setdefault(count, 0)


def steering(stored: Json) -> None:
    """Release 0.1.0 played no episodes, so it left no continuation unfinished."""
    for layout in stored["layouts"].values():
        for arm in layout["arms"]:
            arm.setdefault("unfinished", 0)


def probe(stored: Json) -> Json:
    """The contents of a probe.json. Release 0.2.0 named a number's concordance `pooled_auc`."""
    training = stored["training"]
    if stored.get("seen") is None or "classes" in training:
        return stored
    renamed = {"concordance" if key == "pooled_auc" else key: training[key] for key in training}
    return stored | {"training": renamed}
