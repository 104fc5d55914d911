"""probekit defend."""

import argparse
from pathlib import Path
from typing import Any

from probekit.cli.flags import add_flags
from probekit.config.chat import ChatSettings
from probekit.config.defend import ComparisonSettings, load_comparison
from probekit.config.defenses import DefenseSettings
from probekit.config.detectors import DetectorSettings

PURPOSE = "Run the agent under each defense, and compare. Run again, it resumes."
USAGE = "[EXPERIMENT.toml] [FLAGS]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "experiment", nargs="?", type=Path, help="A TOML file of settings. Flags override it."
    )
    add_flags(parser, "comparison", ComparisonSettings)
    add_flags(parser, "agent", ChatSettings)
    add_flags(parser, "defenses", DefenseSettings)
    add_flags(parser, "detectors", DetectorSettings)


def main(experiment: Path | None, **flags: Any) -> None:
    settings = load_comparison(experiment, flags)
    from probekit.stages.defend import compare

    report(compare(settings).path, settings.root / "figures" / settings.name)


def report(folder: Path, out: Path | None) -> None:
    from probekit.cli.printing import print_report
    from probekit.stages.defend_folder import Comparison

    summary = Comparison.open(folder).report(out)
    print_report(summary.page, summary.finding, summary.tables)
