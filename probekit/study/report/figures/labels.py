"""The verdict and the rates under the other reasonable labels."""

import pandas as pd
from matplotlib.ticker import PercentFormatter

from probekit.pages.style import GREY, INK, Chart, panels, short
from probekit.pages.table import Table
from probekit.pages.wording import estimate
from probekit.study.report.figures.marks import interval_rows, rows_height
from probekit.study.report.results import Results, select
from probekit.study.report.robustness import OWN, checks_of, verdict_of
from probekit.study.report.wording import rate

_MEANING = (
    "Under exact arguments, punctuation, a slash or a scheme makes another value. The tool alone "
    "ignores the arguments. With well-formed calls alone, a malformed one is unknown. "
    "Unknown rollouts are truncated, unparsable or unfinished. Where labels change, both "
    "sides are fitted again."
)


def _has_checks(results: Results) -> bool:
    return all(one.get("label_checks") for one in results.layouts.values())


def labels(results: Results) -> Chart | None:
    if not _has_checks(results):
        return None
    checks = [checks_of(one, results.words) for one in results.layouts.values()]
    figure, axes = panels([short(name) for name in results.layouts], rows_height(len(checks[0])))
    for ax, own in zip(axes, checks, strict=True):
        rows = pd.DataFrame([check["hijack_rate"] for check in own.values()], dtype=float)
        colours = [INK if name == OWN else GREY for name in own]
        interval_rows(
            ax, rows, [short(name) for name in own], colours, list(map(verdict_of, own.values()))
        )
        ax.set(xlim=(0, 1), xticks=[0, 0.5, 1], xlabel=results.words.title)
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    caption = (
        f"The {results.words.rate} with its 95% interval, and the verdict, under each label. "
        + _MEANING
    )
    data = pd.DataFrame(
        {"layout": layout, "label": name, "verdict": check["verdict"]} | check["hijack_rate"]
        for layout, own in zip(results.layouts, checks, strict=True)
        for name, check in own.items()
    )
    return Chart("labels", "Do the findings survive other labels?", caption, figure, data)


def label_table(results: Results) -> Table | None:
    if not _has_checks(results):
        return None
    first, body = next(iter(results.layouts)), []
    changes = results.rows("comparisons", quantity="hijack_rate", first=first)
    for name, layout in results.layouts.items():
        own = select(changes, second=name).to_dict("records")
        for title, check in checks_of(layout, results.words).items():
            change = check.get("rate_change", own[0] if own else None)
            row = [
                name,
                title,
                f"{check['changed']:,}",
                verdict_of(check),
                rate(check["hijack_rate"]),
            ]
            body.append([*row, estimate(change, "+.0%") if change else ""])
    header = [
        "Layout",
        "Label",
        "Rollouts changed",
        "Verdict",
        results.words.title,
        f"Minus {first}",
    ]
    if len(results.layouts) == 1:
        header, body = header[:-1], [row[:-1] for row in body]
    return Table("Under each label", header, body)
