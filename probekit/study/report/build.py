"""Draw a run's report."""

from collections.abc import Sequence
from pathlib import Path

from probekit.pages.page import FirstScreen, Item, check_page, destination, write_page
from probekit.pages.pictures import SavedChart, save
from probekit.pages.style import Chart, theme
from probekit.study.report import answer
from probekit.study.report.diagram import diagram
from probekit.study.report.explorer.widget import explorer
from probekit.study.report.finding import finding
from probekit.study.report.results import Results
from probekit.study.report.sections import Part, sections_of
from probekit.study.report.terms import terms
from probekit.study.store.exported import ExportedRun
from probekit.study.store.reader import StoredRun


def build_report(
    results: Path,
    out: str | Path | None,
    run: StoredRun | ExportedRun | None = None,
    *,
    force: bool = False,
) -> Path:
    """Draw the result tables in ``results`` into ``out``, and return the path of report.html.

    Given the ``run`` that the results are of, the page has an explorer, and the title of the run's
    folder. That of an export may differ from the name under which it was captured.
    """
    tables = Results(results, run)
    summary, output = tables.summary, destination(results.parent, out, force)
    check_page(output)
    with theme():
        sections = {
            title: [item for part in parts for item in _make(part, tables)]
            for title, parts in sections_of(tables).items()
        }
    # The first figure is the main one, and moves to the first screen.
    blocks = (item for items in sections.values() for item in items)
    main = next((block for block in blocks if isinstance(block, SavedChart)), None)
    sections = {title: [i for i in items if i is not main] for title, items in sections.items()}
    said = answer.question(summary), answer.bare_answer(summary), answer.certainty(summary)
    two_outcomes = not tables.of_texts or "positive" in summary["labels"]
    model = summary["model"].get("name")
    return write_page(
        output,
        title=run.path.resolve().name if run else summary["name"],
        subtitle=f"probekit report on {model}" if model else "probekit report",
        lead=FirstScreen(*said, main, diagram(tables), list(answer.cautions(summary))),
        finding=finding(summary)[1:],  # The first paragraph is the answer.
        sections=sections,
        terms=terms(summary),
        widget=explorer(tables, run) if run and two_outcomes and summary["rollouts"] else None,
    )


def _make(part: Part, results: Results) -> Sequence[Item | None]:
    made = part(results)
    if isinstance(made, list):
        return made
    return [save(made) if isinstance(made, Chart) else made]
