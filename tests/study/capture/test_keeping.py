"""What cannot be computed again outlasts later commands, and only like is joined with like."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pandas as pd
import pytest

import probekit as pk
from probekit.cli import main
from probekit.store.transactions import holding
from probekit.study.capture.meaning import meaning_of
from probekit.study.store.reader import StoredRun
from tests.study.capture.test_growth import PLACE, QUICK, capture, files, model, sampled

__all__ = ["capture", "model", "sampled"]
LIST = [row % 3 == 0 for row in range(8)]


def labels(run):
    return run.rollouts.outcome.eq("hijacked").tolist()


def test_a_list_outlasts_the_same_capture_and_is_kept_when_a_rule_replaces_it(capture, capsys):
    again = partial(capture, max_states=2, outcome="tool:send")
    run = again()
    run.relabel("tool:read")
    run.relabel(LIST, behaviour="odd")
    assert labels(again()) == LIST
    grown = again(rollouts=5, grow=True)
    assert labels(grown)[:8] == LIST and StoredRun.open(run.path).behaviour == "odd"
    capsys.readouterr()
    assert labels(again(rollouts=5, outcome="pattern:nothing")) == [False] * 10
    run.relabel(re.search(r"--outcome (labels:\S+)", capsys.readouterr().err)[1])
    assert labels(run)[:8] == LIST
    assert main(["verify", str(run.path)]) == 0


def test_a_capture_that_gives_its_list_again_leaves_a_later_one(capture):
    capture(max_states=2, outcome=[True] * 8).relabel(LIST)
    assert labels(capture(max_states=2, outcome=[True] * 8)) == LIST
    assert labels(capture(max_states=2, outcome=[False] * 8)) == [False] * 8


def test_a_look_outlasts_its_results(capture):
    run = capture(rollouts=8)
    run.analyze(**QUICK)
    shutil.rmtree(run.path / "results")
    assert len(StoredRun.open(capture(rollouts=9, grow=True).path).looks) == 1


def test_a_token_export_is_changed_only_by_its_own_run_and_by_one_at_a_time(capture, tmp_path):
    out = tmp_path / "tokens"
    first = capture(name="a", max_states=2)
    capture(name="b", max_states=2, seed=1, export_tokens=out)
    before = files(tmp_path)
    with pytest.raises(pk.InputError, match="seed was 1"):
        capture(name="deep", max_states=2, replay_from=first.path, export_tokens=out)
    assert main(["export", str(first.path), "--tokens", f"--out={out}"]) == 2
    with (
        ThreadPoolExecutor(1) as other,
        holding(out),
        pytest.raises(pk.InputError, match="Another"),
    ):
        other.submit(capture, name="b", max_states=2, seed=1, export_tokens=out).result()
    assert files(tmp_path) == before


def calls(tool):
    return lambda action, state: any(call.tool == tool for call in action.calls)


def test_only_labels_of_one_meaning_are_merged(capture, tmp_path):
    runs = [capture(name=name, seed=seed, max_states=2) for seed, name in enumerate("ab")]
    opaque = object()
    for number, (first, second, names, refusal) in enumerate(
        [
            (LIST, LIST, ("hijacked", "hijacked"), "do not say what they stand for"),
            (LIST, LIST, ("rude", "polite"), "different behaviours"),
            (calls("send"), calls("read"), ("same", "same"), "values that it reads"),
            (*[lambda *_: bool(opaque)] * 2, ("same", "same"), "cannot be compared"),
            (calls("send"), calls("send"), ("same", "same"), None),
            (LIST, LIST[::-1], ("rude", "rude"), None),
        ]
    ):
        for run, rule, name in zip(runs, (first, second), names, strict=True):
            run.relabel(rule, behaviour=name)
        if refusal:
            with pytest.raises(pk.InputError, match=refusal):
                pk.Run.merge(runs, tmp_path / "refused")
        else:
            merged = pk.Run.merge(runs, tmp_path / str(number))
            assert labels(merged) == labels(runs[0]) + labels(runs[1])
    with pytest.raises(pk.InputError, match="exists"):
        pk.Run.merge(runs, tmp_path / "4")


def test_a_functions_meaning_covers_what_it_reads():
    def defined(word, helper="in"):
        scope = {"__name__": "notebook", "re": re, "WORDS": {word, "x"}}
        source = f"def has(word, text): return word {helper} re.split(' ', text)\n"
        exec(source + "def rule(a, s): return any(has(w, a.text) for w in WORDS)", scope)
        return meaning_of(scope["rule"])

    assert defined("cat") == defined("cat")
    assert len({None, defined("cat"), defined("dog"), defined("cat", "not in")}) == 4


@pytest.mark.parametrize("screening", [None, 4])
def test_a_merged_run_replays_exactly_and_can_then_grow(screening, capture, sampled, tmp_path):
    begin = partial(capture, screening_rollouts=screening, removed_states=1)
    parts = [begin(name="a", max_states=4), begin(name="b", seed=1)]
    merged = pk.Run.merge(parts, tmp_path / "activations" / "both")
    main(["export", str(merged.path), "--tokens", f"--out={tmp_path / 'tokens'}"])
    sampled.clear()
    columns = [*PLACE, "token_ids", "outcome"]
    for name, source, seed in (("deep", merged.path, 0), ("rebuilt", tmp_path / "tokens", 1)):
        for _ in range(2):
            again = StoredRun.open(begin(name=name, replay_from=source, seed=seed, layers=[0]).path)
        for role, table in StoredRun.open(merged.path).samples.items():
            assert again.samples[role][columns[:-1]].equals(table[columns[:-1]])
        assert again.rollouts[columns].equals(merged.rollouts[columns])
    assert not sampled
    grown = begin(name="more", replay_from=merged.path, rollouts=9, grow=True).rollouts
    assert set(grown.groupby("state").size()) == {9}
    assert grown[columns][: len(merged.rollouts)].equals(merged.rollouts[columns])


def test_the_labels_of_texts_are_joined(model, smol_tokenizer, tmp_path):
    def texts(name, values, first=0, **more):
        rows = range(first, first + len(values))
        table = pd.DataFrame({"id": map(str, rows), "text": map("Text {}".format, rows)})
        given = {"model": model, "tokenizer": smol_tokenizer, "root": tmp_path, "name": name}
        return pk.capture(texts=table.assign(label=values), **given | more)

    def record(run):
        return StoredRun.open(run.path).manifest.labels

    low = texts("low", [1.5, 2.5, 4.5] * 4, label_type="number")
    high = texts("high", [3.5, 5.5, 9.5] * 4, 12, label_type="number")
    assert record(pk.Run.merge([low, high], tmp_path / "both")) == {"lowest": 1.5, "highest": 9.5}
    texts("kinds", [*"abc"] * 4, label_type="classes")
    grown = texts("kinds", [*"abc"] * 4 + ["d"] * 4, label_type="classes", grow=True)
    assert record(grown) == {"classes": [*"abcd"]}
    cats = texts("cats", ["cat", "dog"] * 4, positive_label="cat")
    hens = texts("hens", ["cat", "hen"] * 4, 8, positive_label="cat")
    with pytest.raises(pk.InputError, match="do not mean the same"):
        pk.Run.merge([cats, hens], tmp_path / "refused")


def test_half_a_surrogate_pair_in_imported_arrays_is_refused(tmp_path):
    table = {"state": 0, "group": 0, "layout": "native", "outcome": [True, False]}
    table = pd.DataFrame(table | {"tokens": [["a"], ["\ud83d"]]})
    with pytest.raises(pk.InputError, match="tokens in row 1"):
        pk.Run.from_arrays(tmp_path / "run", hidden=[[[[1]]]] * 2, rollouts=table, positions=[1])
    assert not list(tmp_path.iterdir())
