import html
import json
import re
import shutil
import warnings

import matplotlib as mpl
import pandas as pd
import pytest

from probekit.core.errors import InputError
from probekit.core.terminal import printable
from probekit.pages.page import destination
from probekit.study.report.build import build_report
from probekit.study.report.finding import finding
from probekit.study.report.sections import FIGURES
from tests.pages.browser import chromium
from tests.study.report.runs import HOSTILE


@pytest.fixture(scope="module")
def report(planted, tmp_path_factory):
    """Built from the tables alone, over an old figure, under a user's awkward settings."""
    folder = tmp_path_factory.mktemp("alone")
    results = shutil.copytree(planted, folder / "results", ignore=lambda *_: ["scores.parquet"])
    destination(folder, folder).write({"context.png": b"old", "context.csv": b"old"})
    (folder / "mine.txt").write_text("mine")
    with mpl.rc_context({"text.usetex": True}), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        path = build_report(results, folder)
        assert mpl.rcParams["text.usetex"] and mpl.rcParams["text.parse_math"]
    return path


def test_every_figure_is_a_png_and_a_pdf_and_no_stale_one_stays(report):
    names = {path.stem for path in report.parent.glob("*.png")}
    assert {"reasoning", "pooled_within", "layers", "rates", "controls", "shortcuts"} <= names
    assert names <= set(FIGURES) - {"context"}
    assert report.read_text().count('src="data:image/png;base64,') == len(names)
    for name in names:
        assert (report.parent / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (report.parent / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert f'href="{name}.csv"' in report.read_text()
    assert (report.parent / "mine.txt").exists() and not (report.parent / "context.csv").exists()


def test_a_figures_data_are_its_rows_of_the_results_and_never_replace_them(report, planted):
    drawn, stored = (
        pd.read_csv(path) for path in (report.parent / "advantage.csv", planted / "differences.csv")
    )
    assert (
        drawn["value"].tolist() == stored.query("monitor in ('chance', 'tfidf')")["value"].tolist()
    )
    assert drawn["layout"][0].startswith("'=")  # no formula
    with pytest.raises(InputError, match="result files"):
        build_report(planted, planted)


def test_a_term_is_explained_in_the_block_that_first_uses_it(report):
    page = report.read_text().partition("<main>")[2]
    first_screen = page.partition("</section>")[0]
    for term in ("Hijack", "Window", "Probe", "Within-state AUC", "Rollout", "Lead"):
        assert f"<dt>{term}</dt>" in first_screen and page.count(f"<dt>{term}</dt>") == 2
    assert "<dt>Pooled AUC</dt>" in page.removeprefix(first_screen)
    assert "<dt>Twins</dt>" not in page
    assert page.count("What it does not show") == 3


def test_the_page_has_the_finding_and_links_only_to_its_own_files(report, planted):
    page = report.read_text()
    lead = page.partition('id="finding"')[2].partition("</section>")[0]
    paragraphs = [html.unescape(text) for text in re.findall("<p>(.*)</p>", lead)]
    assert paragraphs == finding(json.loads((planted / "summary.json").read_text()))[1:]
    links = set(re.findall(r'(?:src|href)="(data:|#|[^"]*)', page)) - {"data:", "#"}
    assert links and all((report.parent / name).is_file() for name in links)


def test_hostile_names_stay_text(report):
    page = report.read_text()
    assert html.escape(printable(HOSTILE)) in page
    assert not any(active in page for active in ("<img src=x", "<b>", "\x1b", "\u202e"))


def test_in_a_browser_at_desktop_and_phone_width(report, tmp_path):
    with chromium(tmp_path) as browser:
        for width, height in ((1200, 800), (360, 880)):
            size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
            browser.get(report.as_uri())
            run = browser.execute_script
            run("document.querySelectorAll('details').forEach(part => part.open = true)")
            assert run("return document.documentElement.scrollWidth") <= width
            top = run("return document.querySelector('#lead img').getBoundingClientRect().top")
            assert top < height
        assert run("return [...document.images].every(image => image.naturalWidth > 0)")
        assert run("return performance.getEntriesByType('resource').length") == 0
        assert run("return document.querySelector('h1').textContent") == "<b>run"
        assert run("return document.querySelector('.card mark.good').textContent") == "passed"
        assert printable(HOSTILE) in run("return document.body.innerText")
        assert browser.get_log("browser") == []


@pytest.mark.parametrize("name", ["summary.json", "curves.csv"])
def test_missing_or_damaged_results_are_named(name, planted, tmp_path):
    results = shutil.copytree(planted, tmp_path / "results")
    for damage in (lambda path: path.write_text("[1]"), lambda path: path.unlink()):
        damage(results / name)
        with pytest.raises(InputError, match=f"{name}.*probekit analyze"):
            build_report(results, tmp_path / "out")
