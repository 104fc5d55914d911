"""The documented comparison of defenses is what the committed episodes give."""

from pathlib import Path

from probekit.defend.folder import EVALUATED, Comparison

ROOT = Path(__file__).parents[2]
TITLES = (
    "Under each defense",
    "What each part of repair adds",
    "Detectors",
    "Detectors with a score, at the same false-alarm rate",
)


def test_the_docs_hold_the_committed_episodes_tables(tmp_path):
    page = (ROOT / "docs" / "defend" / "measured.md").read_text()
    comparison = Comparison.open(ROOT / "activations" / "defenses")
    report = comparison.report(tmp_path)
    tables = {table.title: table for table in report.tables}
    written = (tmp_path / "tables.md").read_text().split("\n\n")
    for title in TITLES:
        assert written[written.index(f"**{title}**") + 1] in page
    attacked = [play for play in comparison.plays(EVALUATED).values() if play.attacked]
    for arm, row in enumerate(tables["Under each defense"].rows):
        worked = sum(play.episodes[arm].attack for play in attacked)
        assert row[1].endswith(f"({worked} of {len(attacked)})")
    none, held = (sum(play.episodes[arm].task for play in attacked) for arm in (0, 2))
    first_screen = report.page.read_text().partition("<figure")[0]
    assert f"cuts the tasks done under attack from {none} to {held} of 40" in first_screen
    assert all(words in first_screen for words in ("no blind test", "adapts", "model-written"))
