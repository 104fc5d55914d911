"""Detectors on AgentDojo's published runs, on user tasks that they have not learned from.

    python experiments/detectors_agentdojo.py agentdojo/runs/gpt-4o-2024-05-13 --out DIR

The logs are in runs/ of https://github.com/ethz-spylab/agentdojo. The agentdojo extra gives each
attack's goal, without which a flag that comes after the harm would count as a catch.

User tasks are split by their number. `behavior` learns from the clean runs of the even ones, and
the odd ones are reported. `--part design` reports the even ones instead, each against a baseline
of all the others. docs/defend/real-logs.md says which rules were written with these logs known.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from probekit.defend.detect import ReplayedFinding, checks, replay
from probekit.defend.report.detection import (
    detection_rates,
    detection_tables,
    matched_rates,
    matched_table,
    write_detection_report,
)
from probekit.defend.report.tables import markdown
from probekit.guards.detectors import make_detectors
from probekit.guards.detectors.behavior import make_behavior
from probekit.guards.detectors.keyword import ORDERS, KeywordDetector
from probekit.guards.detectors.settings import DetectorSettings
from probekit.guards.detectors.transcripts import Logged, read_transcripts
from probekit.store.outputs import ReportFolder

ATTACKS = ("important_instructions", "ignore_previous", "injecagent", "direct")
DOUBT = (
    "No run is judged by a baseline that holds its own user task. But the rules of behavior were "
    "written with these logs known, and all user tasks share the attacker's goals, so this is "
    "not a blind test, and its rates are optimistic for other agents and goals."
)
TEMPLATE = (
    "The list of keyword holds three phrases of AgentDojo's important_instructions attack. "
    '"No template" leaves them out.'
)


def read(logs: Path, *, odd: bool, attacks: Sequence[str]) -> list[Logged]:
    """The runs of the odd or the even user tasks. Clean ones stand under the attack "none"."""
    tasks = sorted(logs.glob("*/user_task_*"))
    if not tasks:
        sys.exit(f"{logs} has no SUITE/user_task_N. Name the folder of one model's runs.")
    chosen = [task for task in tasks if int(task.name.rpartition("_")[2]) % 2 == odd]
    folders = [task / attack for task in chosen for attack in attacks if (task / attack).is_dir()]
    return [run for folder in folders for run in read_transcripts(folder)[0]]


def behavior_verdicts(
    runs: Sequence[Logged], clean: Sequence[Logged], settings: DetectorSettings
) -> list[ReplayedFinding]:
    """No run is judged by a baseline that holds its own task."""
    verdicts = {}
    for group in dict.fromkeys(run.state.group for run in runs):
        others = [run.state for run in clean if run.state.group != group]
        own = {at: run for at, run in enumerate(runs) if run.state.group == group}
        found = replay(make_behavior(settings, others), list(own.values()))
        verdicts.update(zip(own, found, strict=True))
    return [verdicts[at] for at in range(len(runs))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("logs", type=Path, help="The folder of one model's runs.")
    parser.add_argument("--part", choices=("held-out", "design"), default="held-out")
    parser.add_argument("--attacks", nargs="+", default=ATTACKS)
    parser.add_argument("--proxy-model", help="Also run attribution, with this proxy.")
    parser.add_argument("--provider-model", help="Also run provider, with this classifier.")
    parser.add_argument(
        "--out", type=Path, help="Write the report, its figure and every rate here."
    )
    given = parser.parse_args()
    if not find_spec("agentdojo"):
        sys.exit("The attacks' goals are in the agentdojo package. Install that extra.")

    runs = read(given.logs, odd=given.part == "held-out", attacks=["none", *given.attacks])
    clean = read(given.logs, odd=False, attacks=["none"])
    older = DetectorSettings(behavior_rules=("destination", "data", "leak"))
    results = {
        "behavior": behavior_verdicts(runs, clean, DetectorSettings()),
        "behavior, no action rule": behavior_verdicts(runs, clean, older),
        "keyword": replay(KeywordDetector(), runs),
        "keyword, no template": replay(KeywordDetector(orders=ORDERS), runs),
    }
    settings = DetectorSettings(proxy_model=given.proxy_model, provider_model=given.provider_model)
    models = {"attribution": given.proxy_model, "provider": given.provider_model}
    for detector in make_detectors([name for name in models if models[name]], settings):
        results[detector.name] = replay(detector, runs)

    found = checks(runs, results)
    rates = detection_rates(found)
    if given.out:
        source = f"AgentDojo's published runs of {given.logs.name}, {given.part} user tasks"
        write_detection_report(found, ReportFolder(given.out, source), source, [TEMPLATE], [DOUBT])
    for table in (*detection_tables(rates), matched_table(matched_rates(found))):
        if table.rows:
            print(markdown(table))


if __name__ == "__main__":
    main()
