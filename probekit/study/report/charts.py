"""One chart of a run's report, by the name of its file."""

from collections.abc import Iterator

from probekit.errors import InputError
from probekit.pages.style import Chart, theme
from probekit.study.report.results import Results
from probekit.study.report.sections import sections_of


def charts(results: Results) -> Iterator[Chart]:
    for parts in sections_of(results).values():
        yield from (made for part in parts if isinstance(made := part(results), Chart))


def chart(results: Results, name: str) -> Chart:
    names = []
    with theme():
        for found in charts(results):
            if found.name == name:
                # Ticks are made when they are first drawn, which must happen within the theme.
                found.figure.draw_without_rendering()
                return found
            names.append(found.name)
    raise InputError(f"This run has no figure {name!r}. It has: {', '.join(names)}.")
