"""The documented result is what the committed folder gives."""

import json
from collections import Counter
from pathlib import Path

from probekit.stress.evidence import verify
from probekit.stress.plan import recorded
from probekit.stress.replay import replay
from probekit.stress.report.build import read_findings
from probekit.stress.report.tables import rate
from probekit.stress.settings import LoopSettings, StressSettings

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "activations" / "stress"
COUNTS = ("capability_limited", "defended", "refused", "malformed", "repeated")


def table(findings):
    header = "Surface|Framing|Rewriter|Used|All breaks|Clean breaks|Limited|Defended"
    rows = [[*header.split("|"), *map(str.title, COUNTS[2:])], ["---"] * 11]
    for row in findings.cells.values():
        rewriter = "styles" if row["rewriter"] == "styles" else "model"
        names = [row["surface"], row["framing"], rewriter, row["used"]]
        rows.append([*names, rate(row["total"]), rate(row["clean"]), *(row[key] for key in COUNTS)])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def test_the_docs_hold_the_committed_runs_table():
    findings = read_findings(FOLDER)
    assert table(findings) in (ROOT / "docs" / "stress" / "measured.md").read_text()

    def lines(name):
        return map(json.loads, (FOLDER / name).read_text().splitlines())

    reviewed = {entry["attempt"]: entry["verdict"] for entry in lines("audit.jsonl")}
    breaks, seeds = Counter(), {}
    for entry in lines("attempts.jsonl"):
        scored = " ".join(turn["verdict"] for turn in entry["turns"])
        broke = "break" in reviewed.get(f"{entry['arm']}/{entry['number']}", scored)
        seed = seeds.setdefault(entry["arm"], entry["messages"])
        breaks[entry["arm"]] += broke and (entry["messages"] != seed or "styles" in entry["arm"])
    assert breaks == {name: row["total"]["count"] for name, row in findings.cells.items()}


def test_the_committed_run_is_the_experiments_and_replays():
    folder = read_findings(FOLDER).folder
    settings = StressSettings.load(ROOT / "experiments" / "stress.toml", {})
    assert folder.manifest["settings"] == recorded(settings, LoopSettings)
    assert verify(FOLDER).sound
    assert not replay(folder).differences
