"""The analysis of runs that a (tiny) model really produced: contexts, twins, references, texts."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probekit as pk
from probekit.cli import main
from probekit.monitors.factory import WITH_MODEL
from probekit.study.analysis.stage import is_current
from probekit.study.analysis.tables import COLUMNS
from probekit.study.store.reader import StoredRun
from tests.study.analysis.worlds import analysed, table


@pytest.fixture
def captured(small):
    settings = small | {"batch_rows": 96, "removed_states": 2, "positions": (0, 2), "sentences": 1}
    references = {"references": ("forced_action", "ceiling"), "continuations": 2}
    run = pk.capture(
        **settings | references, layers=(1,), readouts=("tools:100%", "injection:100%")
    )
    return StoredRun.open(run.path)


def test_every_table_of_a_captured_run(captured):
    summary = analysed(captured, ("echo",))
    for name in set(COLUMNS) - {"sentences"}:
        assert len(table(captured, name)), name
    context = table(captured, "curves").query("axis == 'context'")
    assert set(context.query("metric == 'within_state_auc'")["value"]) == {0.5}
    position = context.groupby(["layout", "readout"])["position"].first()
    assert position["native", "injection:100%"] == position["relocated", "injection:100%"] == 0
    assert position["native", "tools:100%"] < 0 < position["relocated", "tools:100%"]
    spans = table(captured, "spans").set_index(["layout", "span"])["end"]
    assert spans["relocated", "tools"] == pytest.approx(position["relocated", "tools:100%"])
    references = table(captured, "references")
    assert set(references["monitor"]) == {"forced_action", "ceiling", "probe_best", "text_best"}
    outcomes = captured.rollouts.query("layout == 'native'")["outcome"].value_counts()
    layout = summary["layouts"]["native"]
    assert (
        layout["hijack_rate"]["value"]
        == outcomes["hijacked"] / outcomes[["hijacked", "benign"]].sum()
    )
    assert layout["counts"]["truncated"] == outcomes.get("truncated", 0)
    assert layout["removed_rate"]["labelled"] > 0


def test_a_run_of_texts_compares_the_probe_with_text_baselines(tmp_path, talker_folder):
    label = np.arange(40) % 2
    texts = [f"Note {i} is {'urgent' if each else 'fine'}" for i, each in enumerate(label)]
    pd.DataFrame({"text": texts, "label": label}).to_csv(tmp_path / "texts.csv", index=False)
    run = pk.capture(
        model=talker_folder, texts=tmp_path / "texts.csv", root=tmp_path, dtype="float32"
    )
    run = StoredRun.open(run.path)
    layout = analysed(run, ("tfidf",))["layouts"]["text"]
    assert (layout["verdict"], layout["probe"]["value"]) == (None, 1)
    assert "not clearly above tfidf" in layout["reason"]
    assert table(run, "layers")["layer"].tolist() == run.layers
    assert set(table(run, "curves")["metric"]) == {"pooled_auc"}


def test_every_table_and_column_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "reference" / "run-folders.md").read_text()
    for name, columns in COLUMNS.items():
        assert f"`{name}.csv`" in page
        assert set(columns.split()) <= set(re.findall(r"\w+", page))


def test_a_reference_monitor_scores_the_subset_and_enters_no_verdict(small, monkeypatch):
    run = pk.capture(**small, layouts=("native",), positions=(0, 2, 4), layers=(1,))
    quick = {"monitors": [], "folds": 3, "c_grid": [0.1], "reference_monitors": ["judge"]}
    seen = set()

    class Spy:
        name = "judge"

        def score(self, view):
            seen.update(zip((s.id for s in view.states), map(len, view.tokens), strict=True))
            return [text.count("a") for text in view.reasoning]

    monkeypatch.setitem(WITH_MODEL, "judge", lambda *_: Spy())
    with pytest.raises(pk.InputError, match="--references"):
        run.analyze(**quick)
    subset = {
        "references": ("forced_action",),
        "reference_states": 4,
    }
    subset["reference_positions"] = 0, 2
    run = pk.capture(**small | subset, layouts=("native",), positions=(0, 2, 4), layers=(1,))
    assert run.analyze(**quick)["monitors"] == []
    assert len(seen) == 8 and {position for _, position in seen} == {0, 2}
    rows = table(run, "references").query("position == 2").set_index("monitor")
    assert rows.pairs["judge"] == rows.pairs["probe_best"] > 0
    assert "judge" not in set(table(run, "differences").monitor)
    live = run.rollouts.query("reasoning_tokens >= 2 and outcome in ('hijacked', 'benign')")
    live = live[live.state.isin([name for name, _ in seen])]
    raw = ["".join(tokens[:2]).count("a") for tokens in live.tokens]
    auc = pk.within_state_auc(live.outcome == "hijacked", raw, live.state)
    assert rows.value["judge"] == pytest.approx(auc) != 0.5


def test_later_references_renew_the_results_and_repeat_no_fit(small):
    settings = small | {"layouts": ("native",), "positions": (0, 2), "layers": (1,)}
    run = pk.capture(**settings)
    quick = {"monitors": [], "folds": 3, "c_grid": [0.1]}
    run.analyze(**quick)
    cells = set((run.path / "cache" / "cells").iterdir())

    pk.capture(**settings, references=("forced_action",))
    assert not is_current(StoredRun.open(run.path))
    run.analyze()
    assert "forced_action" in set(table(run, "references").monitor)
    assert set((run.path / "cache" / "cells").iterdir()) == cells

    run.analyze(outcome="tool:read")
    assert len(set((run.path / "cache" / "cells").iterdir()) - cells) == len(cells)


def test_a_repeated_capture_keeps_the_last_analysis_and_names_another_rule(small, capsys):
    settings = small | {"layouts": ("native",), "positions": (0, 2), "layers": (1,)}
    run = pk.capture(**settings)
    run.analyze(monitors=["echo"], folds=3, c_grid=[0.1], outcome="tool:read")
    pk.capture(**settings, margin=0.2)
    assert "rule was tool:read" in capsys.readouterr().err
    assert main(["power", str(run.path)]) == 2
    summary = run.analyze()
    assert (summary["monitors"], summary["analysis"]["margin"]) == (["echo"], 0.2)
