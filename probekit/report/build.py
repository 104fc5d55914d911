"""Write a run's figures and its one self-contained page."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from probekit.report import tables
from probekit.report.figures import behaviour, checks, context, maps, reasoning, texts
from probekit.report.figures.style import DPI, Plate, theme
from probekit.report.finding import finding
from probekit.report.results import Results
from probekit.report.tables import Table
from probekit.store.atomic import write_bytes, write_text
from probekit.terminal import printable

Part = Callable[[Results], Plate | Table | list[Table] | None]

OF_ROLLOUTS: dict[str, Sequence[Part]] = {
    "Summary": [tables.overview],
    "Along the reasoning": [
        reasoning.reasoning,
        tables.positions,
        reasoning.advantage,
        reasoning.references,
        reasoning.pooled_and_within,
        reasoning.sentences,
    ],
    "Along the prompt": [context.context],
    "Layers": [maps.layers],
    "Behaviour": [behaviour.rates, tables.rates],
    "Layouts": [behaviour.layout_rates, behaviour.layout_aucs],
    "Controls": [tables.controls, checks.controls, context.tool_block],
    "Shortcuts": [checks.shortcuts, tables.shortcuts],
    "In use": [behaviour.operating, tables.alarms, maps.transfer],
    "Settings": [tables.provenance],
}
OF_TEXTS: dict[str, Sequence[Part]] = {
    "Probe and baselines": [texts.text_monitors, texts.text_layers, tables.detection],
    "Checks": [tables.controls, texts.text_shortcuts],
    "Settings": [tables.provenance],
}
FIGURES = (
    *("reasoning", "advantage", "references", "pooled_within", "sentences", "context", "layers"),
    *("rates", "layouts", "layout_aucs", "controls", "tool_block", "shortcuts", "operating"),
    *("transfer", "monitors"),
)


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    png: str
    width: int
    height: int


def build_report(results: Path, out: Path) -> Path:
    """Draw the result tables in ``results`` into ``out``, and return the path of report.html."""
    found = Results(results)
    sections: dict[str, list[Picture | Table]] = {}
    with theme():
        for title, parts in (OF_TEXTS if found.of_texts else OF_ROLLOUTS).items():
            if items := [item for part in parts for item in _make(part, found, out)]:
                sections[title] = items
    drawn = {
        item.name for items in sections.values() for item in items if isinstance(item, Picture)
    }
    for name in set(FIGURES) - drawn:  # a figure left by an earlier analysis would mislead
        for suffix in ("png", "pdf"):
            (out / f"{name}.{suffix}").unlink(missing_ok=True)
    page = _template().render(
        summary=found.summary, finding=finding(found.summary), sections=sections
    )
    write_text(out / "report.html", page)
    return out / "report.html"


def _make(part: Part, results: Results, out: Path) -> Sequence[Picture | Table]:
    made = part(results)
    if not isinstance(made, Plate):
        listed = made if isinstance(made, list) else [made]
        return [table for table in listed if table and table.rows]
    files = made.files()
    for suffix, data in files.items():
        write_bytes(out / f"{made.name}.{suffix}", data)
    width, height = (round(DPI * inches) for inches in made.figure.get_size_inches())
    png = base64.b64encode(files["png"]).decode()
    return [Picture(made.name, made.title, made.caption, png, width, height)]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("probekit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment.get_template("report.html")
