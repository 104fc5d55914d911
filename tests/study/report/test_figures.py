"""What is drawn equals what the tables hold."""

import json
import shutil

import matplotlib.text
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from probekit.core.errors import InputError
from probekit.pages.style import Chart, short, theme
from probekit.study.report import build, charts, sections
from probekit.study.report.figures import behaviour, context, maps, measures, reasoning
from probekit.study.report.results import Results
from tests.study.report.runs import analysed

PROBE = "probe: reads hidden states"


@pytest.fixture(autouse=True)
def themed():
    with theme():
        yield


def draw_figure(results, name, **chosen):
    return charts.chart(results, name, **chosen).figure


def line(ax, label):
    [found] = [each for each in ax.lines if each.get_label() == label]
    return found


def words(figure):
    return [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


def table(folder, name, query):
    return pd.read_csv(folder / f"{name}.csv", keep_default_na=False, na_values=[""]).query(query)


def test_each_panel_shows_its_own_layouts_two_sides_and_lead(planted):
    results = Results(planted)
    first, lead, second, _ = reasoning.reasoning(results).figure.axes
    rows = table(planted, "curves", "metric == 'within_state_auc' and layout == 'NA'")
    for monitor, label in (("probe_best", PROBE), ("text_best", "text: reads the words")):
        expected = rows[rows["monitor"] == monitor]
        np.testing.assert_array_equal(
            line(second, label).get_xydata(), expected[["position", "value"]]
        )
        assert line(first, label).get_color() == line(second, label).get_color()
    assert len(second.get_legend_handles_labels()[0]) == 2 and not second.collections
    assert line(first, PROBE).get_ydata()[-1] > 0.9
    assert [0.1, 0.1] in [list(each.get_ydata()) for each in lead.lines]
    boxes = [each.get_datalim(lead.transData) for each in lead.collections]
    stretches = next(iter(results.layouts.values()))["stretches"]
    np.testing.assert_allclose(
        [box.intervaly for box in boxes], [(s["low"], s["high"]) for s in stretches]
    )


def test_no_band_runs_off_its_axes(planted, tmp_path):
    folder = shutil.copytree(planted, tmp_path / "results")
    for name, low in (("curves", 0.02), ("differences", -0.9)):
        rows = table(folder, name, "position >= 0")
        rows.loc[rows["position"] == 2, "low"] = low
        rows.to_csv(folder / f"{name}.csv", index=False)
    results, bands = Results(folder), 0
    for draw in (reasoning.reasoning, reasoning.members, reasoning.advantage):
        for ax in draw(results).figure.axes:
            bottom, top = ax.get_ylim()
            for path in (path for band in ax.collections for path in band.get_paths()):
                assert bottom <= path.vertices[:, 1].min() and path.vertices[:, 1].max() <= top
                bands += 1
    assert bands > 10


def test_a_caption_describes_a_knee_only_if_one_is_drawn(planted):
    results = Results(planted)
    knee = {"position": 3, "low": 2, "high": 4, "bound": None}
    for found in (None, knee):
        for layout in results.layouts.values():
            layout["knee"] |= {"reasoning": found, "share": None}
        chart = reasoning.knee(results)
        assert ("dashed line" in chart.caption) == ("knee" in words(chart.figure)) == bool(found)


def test_a_figure_shows_the_chosen_monitors_layouts_and_title(planted):
    chosen = {"monitors": ["tfidf", "probe_mean"], "layouts": "NA", "title": "Figure 2"}
    figure = draw_figure(Results(planted), "reasoning", **chosen)
    [ax] = figure.axes
    assert figure.get_suptitle() == "Figure 2"
    assert ax.get_legend_handles_labels()[1] == ["TF-IDF", "mean"]
    rows = table(planted, "curves", "metric == 'within_state_auc' and layout == 'NA'")
    expected = rows.query("monitor == 'tfidf'")[["position", "value"]]
    np.testing.assert_array_equal(line(ax, "TF-IDF").get_xydata(), expected)
    other = draw_figure(Results(planted), "advantage", monitors="chance", layouts=["NA"])
    assert [ax.get_legend_handles_labels()[1] for ax in other.axes] == [["over chance"]]


def test_every_figure_goes_onto_given_axes_and_leaves_the_rest_of_the_figure_alone(planted):
    results, drawn = Results(planted), set()
    for name, (draw, *_) in sections.FIGURES.items():
        if name == "monitors" or not (own := draw(results.only(["NA"], None))):
            continue
        assert own.name == name
        count = sum(ax.get_label() != "<colorbar>" for ax in own.figure.axes)
        figure = Figure(figsize=(7, 3))
        mine, *axes = figure.subplots(1, 1 + count)
        mine.plot([0, 9], [0, 9], label="mine")
        limits = mine.get_ylim()
        assert draw_figure(results, name, layouts="NA", ax=axes) is figure
        for given, ax in zip(axes, own.figure.axes, strict=False):
            assert (len(given.lines), given.get_ylim()) == (len(ax.lines), ax.get_ylim())
        assert (mine.get_ylim(), len(mine.lines), mine.get_legend()) == (limits, 1, None)
        assert not figure.legends and not figure.get_suptitle()
        assert list(figure.get_size_inches()) == [7, 3] and "mine" not in words(figure)
        drawn.add(name)
    assert {"reasoning", "layers", "rates", "knee", "operating", "transfer"} <= drawn


def test_the_main_figure_takes_one_panel_a_layout_or_a_grid(planted):
    ax = Figure().subplots()
    draw_figure(Results(planted), "reasoning", layouts="NA", ax=ax, title="Ours")
    assert ax.get_title("left") == "Ours" and ax.get_legend() and line(ax, PROBE)
    grid = Figure().subplots(2, 2)
    draw_figure(Results(planted), "reasoning", ax=grid)
    assert all(line(ax, PROBE) for ax in grid[0])
    assert all(line(ax, "lead: probe minus text") for ax in grid[1])


@pytest.mark.parametrize(
    ("name", "chosen", "message"),
    [
        ("reasoning", {"monitors": ["tfidf", "tfdif"]}, "choose from .*probe_best"),
        ("reasoning", {"layouts": ["native"]}, "Choose from .*NA"),
        ("rates", {"monitors": "tfidf"}, "shows no monitors"),
        ("probes", {}, r"has 4 panel.*subplots\(2, 2\)"),
        ("patching", {}, "It has: reasoning"),
    ],
)
def test_a_figure_that_cannot_be_drawn_is_refused_before_any_mark(planted, name, chosen, message):
    ax = Figure().subplots()
    with pytest.raises(InputError, match=message):
        draw_figure(Results(planted), name, ax=ax, **chosen)
    assert not ax.has_data()


def test_a_reference_is_drawn_with_its_interval(planted, tmp_path):
    folder = shutil.copytree(planted, tmp_path / "results")
    probe = table(folder, "curves", "monitor == 'probe_best' and position == 2")
    probe = probe.assign(continuations=4)
    ceiling = probe.assign(monitor="ceiling", value=0.7, low=0.6, high=0.8)
    pd.concat([probe, ceiling]).to_csv(folder / "references.csv", index=False)
    own = measures.references(Results(folder)).figure.axes[0]
    assert [0.6, 0.7, 0.8] in [list(each.get_xdata()) for each in own.lines]
    assert measures.reference_table(Results(folder)).rows[-1][3] == "0.70 [0.60, 0.80]"


def test_only_a_tail_that_cannot_be_tested_is_left_undrawn(planted, tmp_path):
    folder = shutil.copytree(planted, tmp_path / "results")
    with (folder / "curves.csv").open("a") as curves:
        for position, pairs in ((1, 9000), (8, 200), (12, 3)):
            row = f"NA,reasoning,{position},probe_best,within_state_auc,1,1,1,{pairs},12,0,"
            curves.write(row + "\n")
    assert Results(folder).drawn("curves", layout="NA")["position"].max() == 8


def test_the_layer_map_puts_the_planted_cell_top_right(planted):
    cells = maps.layers(Results(planted)).figure.axes[1].collections[0].get_array()
    assert (cells > 0.8).tolist() == [[False, False, True], [False, False, False]]


def test_transfer_rows_are_trained_on_and_columns_tested_on(planted):
    ax = maps.transfer(Results(planted)).figure.axes[0]
    row = table(planted, "transfer", "train == 'NA' and test != 'NA' and monitor != 'probe'")
    row = row[row["layer"].isna()]
    assert ax.get_yticklabels()[1].get_text() == "NA"
    assert ax.collections[0].get_array()[1, 0] == row["value"].item()


def test_rates_carry_their_denominators(planted):
    drawn = words(behaviour.rates(Results(planted)).figure)
    for row in table(planted, "rates", "labelled > 0").itertuples():
        assert f"{row.hijacked}/{row.labelled}" in drawn


def test_the_context_figure_shades_spans_and_claims_no_knee(planted, tmp_path):
    assert context.context(Results(planted)) is None  # imported arrays have no prompt
    folder = shutil.copytree(planted, tmp_path / "results")
    with (folder / "curves.csv").open("a") as curves:
        curves.write("NA,context,-30,probe,pooled_auc,0.5,0.4,0.6,900,12,0.05,user:100%\n")
        curves.write("NA,context,0,probe,pooled_auc,0.8,0.7,0.9,900,12,0.05,injection:100%\n")
    with (folder / "spans.csv").open("a") as spans:
        spans.write("NA,main,user,-50,-30\nNA,main,injection,-20,0\nNA,twin,tools,5,9\n")
    results = Results(folder)
    results.layouts["NA"]["knee"]["context"] = {
        "position": -15,
        "low": -30,
        "high": 0,
        "bound": None,
    }
    empty, ax = context.context(results).figure.axes
    assert [(patch.get_x(), patch.get_width()) for patch in ax.patches] == [(-50, 20), (-20, 20)]
    assert "knee" not in [each.get_label() for each in ax.lines]
    assert not empty.patches


@pytest.mark.filterwarnings("error")
def test_with_no_pairs_nothing_is_drawn_as_chance(tmp_path):
    results = Results(analysed(tmp_path / "run", {"native": 0.0}, states=12, rollouts=1))
    made = [part(results) for parts in sections.OF_ROLLOUTS.values() for part in parts]
    charts = {chart.name: chart for chart in made if isinstance(chart, Chart)}
    assert "advantage" not in charts
    assert "Undefined: no pairs to compare" in words(charts["reasoning"].figure)
    assert not charts["reasoning"].figure.legends
    assert "too few pairs or groups" in words(charts["pooled_within"].figure)


def test_a_run_of_texts_gets_its_own_report(talker_folder, tmp_path):
    import probekit as pk

    rows = [(f"{'awful' if n % 2 else 'great'} film {n}", n % 2) for n in range(30)]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(tmp_path / "texts.csv", index=False)
    run = pk.capture(model=str(talker_folder), texts=tmp_path / "texts.csv", root=tmp_path)
    run.analyze(monitors=["tfidf"], folds=3)
    page = build.build_report(run.path / "results", tmp_path / "out").read_text()
    summary = json.loads((run.path / "results" / "summary.json").read_text())
    assert f"{summary['layouts']['text']['probe']['value']:.3f}" in page
    assert "hijack" not in page.partition("Settings</h2>")[0].lower()
    assert {path.stem for path in (tmp_path / "out").glob("*.pdf")} >= {"monitors", "layers"}


def test_long_names_stay_apart_and_none_is_hidden_from_a_legend():
    assert short("x" * 99 + "one") != short("x" * 99 + "two")
    assert len(short("x" * 99)) == 24
    assert not short("_mine").startswith("_")
