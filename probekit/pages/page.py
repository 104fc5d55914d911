"""Write the one self-contained page that holds a report."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from probekit.core.terminal import printable
from probekit.pages.pictures import SavedChart
from probekit.pages.table import Table
from probekit.store import migrate
from probekit.store.outputs import ReportFolder, run_id

PAGE = "report.html"


class Paragraphs(NamedTuple):
    """Paragraphs of plain text."""

    title: str
    paragraphs: Sequence[str]


class Diagram(NamedTuple):
    """A drawing in HTML, whose words stay readable at any width."""

    title: str
    html: str
    """From `render`, which escapes what it is given."""
    caption: str


class FirstScreen(NamedTuple):
    """The first screen. Each text is a sentence or two for a reader who is new."""

    question: str
    answer: str
    certainty: str
    figure: SavedChart | None = None
    diagram: Diagram | None = None
    cautions: Sequence[str] = ()
    """What makes the answer unsafe to act on. It stands out beneath the answer."""


class Widget(NamedTuple):
    """An interactive section at the end of a page."""

    anchor: str
    title: str
    html: str
    script: str
    """The script within ``html``. The page's security policy lets it run, and no other."""

    @property
    def script_digest(self) -> str:
        return base64.b64encode(hashlib.sha256(self.script.encode()).digest()).decode()


Item = SavedChart | Table | Paragraphs | Diagram


class Report(NamedTuple):
    """A written report, and the parts of it that a command prints."""

    page: Path
    finding: list[str]
    tables: list[Table]
    ending: Sequence[str] = ()
    """The verdict, the rates and the next command, for the terminal's last lines."""


class Glossary:
    """Is shown a page's blocks in reading order, and remembers which terms they have used."""

    def __init__(self, terms: Mapping[str, str]) -> None:
        self._terms = terms
        self._waiting = {term: _term_pattern(term) for term in terms}

    def new_in(self, *texts: str) -> dict[str, str]:
        """The terms that these texts are the first to use, then those that their meanings use."""
        text = "\n".join(texts)
        matches = {term: pattern.search(text) for term, pattern in self._waiting.items()}
        starts = {term: match.start() for term, match in matches.items() if match}
        new = {term: self._terms[term] for term in sorted(starts, key=starts.__getitem__)}
        for term in new:
            del self._waiting[term]
        return new | self.new_in(*new.values()) if new else {}

    def used(self) -> dict[str, str]:
        """Every term so far, in alphabetical order."""
        terms = sorted(self._terms.keys() - self._waiting.keys(), key=str.casefold)
        return {term: self._terms[term] for term in terms}


def _term_pattern(term: str) -> re.Pattern[str]:
    """The term as a whole word in any case, perhaps inflected, with any mark between its parts.

    A hidden state is no "state".
    """
    words = "[ _-]".join(map(re.escape, re.split("[ _-]", term)))
    return re.compile(rf"(?<!\w)(?<!hidden ){words}(s|es|d|ed)?(?!\w)", re.IGNORECASE)


def figures_folder(run: Path) -> Path:
    """ROOT/figures/NAME for a run in ROOT/activations/NAME, or figures/ inside any other run."""
    for path in (run, run.resolve()):
        if path.parent.name == "activations":
            return path.parent.parent / "figures" / path.name
    return run.resolve() / "figures"


def destination(run: Path, out: str | Path | None, force: bool = False) -> ReportFolder:
    """Where a run's report goes. Its default folder belongs to whichever run has its name."""
    default, of = figures_folder(run), run_id(run)
    if out is not None and Path(out).resolve() != default.resolve():
        return ReportFolder(Path(out), f"the run {of}", force, of)
    owner = f"the run whose default folder is {default.name}"
    return ReportFolder(Path(out or default), owner, force, of, migrate.linked_files(default))


def check_page(out: ReportFolder, figures: Iterable[str] = ()) -> None:
    """Refuse a folder ahead of any work, if the page or one of these figures could not go in."""
    out.check([PAGE, *(f"{name}.{kind}" for name in figures for kind in ("png", "pdf", "csv"))])


def render(package: str, template: str, **values: Any) -> str:
    """Fill in a file of the package's templates folder. Every value is escaped for HTML."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment.get_template(template).render(values)


def _is_shown(item: Item | None) -> bool:
    return bool(item.rows) if isinstance(item, Table) else item is not None


def write_page(
    out: ReportFolder,
    *,
    title: str,
    subtitle: str,
    finding: Sequence[str],
    sections: Mapping[str, Sequence[Item | None]],
    terms: Mapping[str, str],
    lead: FirstScreen | None = None,
    tables: Mapping[str, bytes] | None = None,
    widget: Widget | None = None,
) -> Path:
    """Write report.html into ``out``, without what is empty or None, and return its path.

    Each of ``terms`` is explained beneath the block that first uses it, and again at the end.
    The figures' files and the files in ``tables`` are written with it, as one change.
    """
    filled = {title: list(filter(_is_shown, items)) for title, items in sections.items()}
    sections = {title: items for title, items in filled.items() if items}
    blocks = [lead and lead.figure, *(item for items in sections.values() for item in items)]
    charts = [block for block in blocks if isinstance(block, SavedChart)]
    files = {name: data for chart in charts for name, data in chart.files.items()}
    files |= tables or {}
    page = render(
        __package__,
        PAGE,
        title=title,
        subtitle=subtitle,
        lead=lead,
        finding=finding,
        sections=sections,
        glossary=Glossary(terms),
        data_files={name.removesuffix(".csv") for name in files},
        widget=widget,
    )
    out.write(files | {PAGE: page.encode()})
    return out.path / PAGE
