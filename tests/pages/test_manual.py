"""The manual's reference pages, built with its own settings and opened from the disk."""

from pathlib import Path

import pytest

from tests.pages.browser import chromium

ROOT = Path(__file__).parents[2]
PAGES = ("commands", "settings", "api", "run-folders")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("material")
    from mkdocs.commands.build import build
    from mkdocs.config import load_config

    folder = tmp_path_factory.mktemp("site")
    only = {"exclude_docs": "*.md\n!reference/*.md", "nav": None, "strict": False}
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(folder), **only))
    return folder


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as session:
        yield session


def visit(browser, site, page, width=1280):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get((site / "reference" / f"{page}.html").as_uri())


@pytest.mark.parametrize("flag", ["--max-states", "--plant-tool", "--force"])
def test_search_finds_a_flag_typed_with_its_dashes(browser, site, flag):
    from selenium.webdriver.support.wait import WebDriverWait

    visit(browser, site, "settings")
    box = browser.find_element("name", "query")
    box.click()
    box.send_keys(flag)
    marks = (
        "return [...document.querySelectorAll('.md-search-result mark')].map(m => m.textContent)"
    )
    WebDriverWait(browser, 30, 0.2).until(lambda _: flag[2:] in browser.execute_script(marks))
    links = browser.find_elements("css selector", ".md-search-result__link")
    assert any("commands.html" in link.get_attribute("href") for link in links)
    loaded = "return performance.getEntriesByType('resource').map(entry => entry.name)"
    assert not [name for name in browser.execute_script(loaded) if name.startswith("http")]


@pytest.mark.parametrize("width", [1280, 390])
def test_no_reference_table_is_cut_off(browser, site, width):
    cut = """const edge = document.querySelector('article').getBoundingClientRect().right + 1;
        return [...document.querySelectorAll('article td, article li')]
            .filter(cell => cell.getBoundingClientRect().right > edge)
            .map(cell => cell.textContent.slice(0, 60))"""
    for page in PAGES:
        visit(browser, site, page, width)
        assert browser.find_elements("css selector", "article td, article li")
        assert browser.execute_script(cut) == [], page


def test_the_copy_button_leaves_out_prompts_and_output(browser, site):
    visit(browser, site, "api")
    code = browser.find_element("xpath", "//code[contains(., '>>> pk.Run.open(\"demo\").layouts')]")
    listen = "addEventListener('copy', () => (window.copied = document.activeElement.value))"
    browser.execute_script(f"{listen}; arguments[0].scrollIntoView({{block: 'center'}})", code)
    code.find_element("xpath", "..//button[@data-md-type='copy']").click()
    assert browser.execute_script("return window.copied") == 'pk.Run.open("demo").layouts'
