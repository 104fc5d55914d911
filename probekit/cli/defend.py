"""probekit defend, and probekit approve for what its isolation harness holds."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from probekit.cli.command import (
    EXPERIMENT,
    FORCE,
    argument,
    command,
    flags_of,
    json_switch,
    path,
    switch,
)
from probekit.cli.printing import print_lines, print_report
from probekit.core.errors import InputError
from probekit.defend.settings import ComparisonSettings, DefendSettings
from probekit.guards.defenses.settings import DefenseSettings
from probekit.guards.detectors.settings import DetectorSettings
from probekit.sampling.chat_settings import ChatSettings

if TYPE_CHECKING:
    from probekit.guards.defenses.approvals import Item, Status

_IDS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "ID"}


@command(
    "defend",
    "[EXPERIMENT.toml] [FLAGS]",
    EXPERIMENT,
    FORCE,
    flags_of("comparison", ComparisonSettings),
    flags_of("agent", ChatSettings),
    flags_of("defenses", DefenseSettings),
    flags_of("detectors", DetectorSettings),
)
def defend(experiment: Path | None, force: bool, **flags: Any) -> None:
    """Run the agent under each defense, and compare. Run again, it resumes."""
    settings = DefendSettings.load(experiment, flags)
    from probekit.defend.comparison import compare
    from probekit.pages.page import check_page, destination

    check_page(destination(settings.folder, None, force))
    report(compare(settings).path, None, force)


def report(folder: Path, out: Path | None, force: bool) -> None:
    from probekit.defend.folder import Comparison

    print_report(*Comparison.open(folder).report(out, force=force))


@command(
    "approve",
    "FOLDER [--approve ID...] [--reject ID...] [--all] [--json]",
    path("folder", "The run or harness folder.", metavar="FOLDER"),
    argument("--approve", "Let the agent read the sanitised text.", **_IDS),
    argument("--reject", "Keep the episodes that met this content held.", **_IDS),
    switch("--all", "List decided items too.", dest="every"),
    json_switch("A JSON line an item."),
)
def approve(
    folder: Path, approve: list[str], reject: list[str], every: bool, as_json: bool
) -> None:
    """List, approve or reject the content that waits in an approval queue."""
    from probekit.guards.defenses.approvals import QUEUE, Approvals
    from probekit.store.seal import SEAL, extending

    places = [
        file.parent for file in (folder / QUEUE, *folder.glob(f"*/{QUEUE}")) if file.is_file()
    ]
    if len(places) != 1:
        raise InputError(
            f"{folder} has {len(places) or 'no'} approval queues ({QUEUE}). Give the one folder in "
            "which isolation-harness, at --risk high, has held something."
        )
    queue = Approvals(places[0])
    decisions: list[tuple[str, Status]] = [(given, "approved") for given in approve]
    decisions += [(given, "rejected") for given in reject]
    run = places[0].resolve().parent
    sealed = decisions and (run / SEAL).exists()
    with extending(run, f"{places[0].resolve().name}/{QUEUE}") if sealed else nullcontext():
        queue.decide(decisions)
    items = queue.items()
    named = {given.strip().lower() for given, _ in decisions}
    for item in items:
        if every or (item.id in named if named else item.status == "pending"):
            if as_json:
                print(json.dumps({"id": item.id} | asdict(item)))
            else:
                _show(item)
    if not as_json:
        waiting = sum(item.status == "pending" for item in items)
        rerun = " Run the same command that held them again to go on." if approve else ""
        print(f"Pending: {waiting} of {len(items)}.{rerun}")


def _show(item: "Item") -> None:
    titles = ("original", "sanitised", "rationale")
    # Folded, never cut: a person must see all that they approve.
    table = Table(*(Column(title, ratio=1, overflow="fold") for title in titles), expand=True)
    table.add_row(*(Text(_visible(getattr(item, title))) for title in titles))
    print_lines(f"{item.id}  {item.status}  {item.source_type}  session {item.session_id!r}")
    Console().print(table)


def _visible(text: str) -> str:
    """Spell out invisible characters too, since a model reads them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
