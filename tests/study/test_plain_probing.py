"""Runs of texts: data sets, classes and numbers, against scikit-learn on a plain pass."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probekit as pk
from probekit.cli import main
from probekit.store import migrate
from tests.tiny import plain_pass, random_model

ENDS = np.array(["red", "green", "blue", "black", "white", "brown"])
QUICK = {"monitors": ["tfidf"], "folds": 3, "c_grid": [0.1]}
MODEL = random_model()


def frame(start, label, rows=48):
    """A random model shows the last word well. One label in eight is that of another word."""
    index = np.arange(rows)
    texts = [f"{start} {number} is {ENDS[number % 6]}" for number in index]
    return pd.DataFrame({"text": texts, "label": label((index + (index % 8 == 7)) % 6)})


@pytest.fixture
def capture(tmp_path, smol_tokenizer):
    def run(texts, name="texts", **settings):
        given = QUICK | {"root": tmp_path, "name": name, "layers": [1]} | settings
        return pk.capture(model=MODEL, tokenizer=smol_tokenizer, texts=texts, **given)

    return run


@pytest.fixture
def hidden(smol_tokenizer):
    return lambda texts: np.stack(
        [plain_pass(MODEL, smol_tokenizer.encode(t))[1, -1] for t in texts]
    )


def logistic(x, y):
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-8)).fit(x, y)


def probe_scores(run):
    return run.scores.query("monitor == 'probe'").sort_values("row", kind="stable")


def test_transfer_shows_a_reversed_data_set_and_never_trains_on_a_tested_group(capture, hidden):
    sets = {
        "cars": frame("Car", lambda word: word < 3),
        "hats": frame("Hat", lambda word: word < 3),
        "flipped": frame("Cup", lambda word: word >= 3),
    }
    sets = {name: table.assign(group=table.index // 2) for name, table in sets.items()}
    run = capture(sets)
    found = (
        run.table("transfer").query("layer.isna()").set_index(["monitor", "train", "test"])["value"]
    )
    assert len(found) == 2 * (9 + 3)
    assert found["probe", "cars", "hats"] > 0.6 > 0.3 > found["probe", "(all others)", "flipped"]
    table, fold = run.rollouts, probe_scores(run)["fold"].to_numpy()
    x, y = hidden(pd.concat(sets.values())["text"]), table["label"].eq("true").to_numpy()
    for train, rows in {
        "cars": table.dataset == "cars",
        "(all others)": table.dataset != "hats",
    }.items():
        each = []
        for number in range(3):
            fit, test = rows & (fold != number), (table.dataset == "hats") & (fold == number)
            each.append(
                metrics.roc_auc_score(y[test], logistic(x[fit], y[fit]).decision_function(x[test]))
            )
        assert found["probe", train, "hats"] == pytest.approx(np.mean(each), abs=0.02)
    assert run.figure("transfer").axes[0].get_ylabel() == "Trained on"
    with pytest.raises(pk.InputError, match="a group of the same name"):
        run.evaluate(run.fit_probe(datasets=["cars"]))
    with pytest.raises(pk.InputError, match=r"choose from \['cars'"):
        run.fit_probe(datasets=["bikes"])


def test_train_on_one_file_and_test_on_another(capture, hidden, tmp_path, smol_tokenizer, capsys):
    train, test = (frame(start, lambda word: word < 2) for start in ("Car", "Hat"))
    first = capture(train, "train")
    # The other run names the other label positive, and holds five of the training texts.
    second = capture(pd.concat([test, train[:5]]), "test", positive_label="false")
    assert (
        main(["fit", str(first.path), "--out", str(tmp_path / "p"), "--test", str(second.path)])
        == 0
    )
    probe = pk.load_probe(tmp_path / "p")
    expected = logistic(hidden(train.text), train.label).decision_function(hidden(test.text))
    np.testing.assert_allclose(
        probe.score_texts(MODEL, test.text, smol_tokenizer), expected, atol=0.01
    )
    auc, accuracy = second.evaluate(probe).to_dict("records")
    assert (auc["texts"], auc["left_out"]) == (48, 5)
    assert (
        auc["low"]
        < auc["value"]
        == pytest.approx(metrics.roc_auc_score(test.label, expected), abs=0.005)
    )
    predicted = expected > np.log(train.label.mean() / (1 - train.label.mean()))
    assert accuracy["value"] == pytest.approx(
        metrics.balanced_accuracy_score(test.label, predicted)
    )
    assert f"{auc['value']:.3f}" in capsys.readouterr().out
    with pytest.raises(pk.InputError, match="different model"):
        probe.score_texts(random_model(seed=1), ["Hat"], smol_tokenizer)
    assert main(["fit", str(first.path), "--out", str(tmp_path / "q"), "--leave-out", "0.5"]) == 2

    first.analyze(), second.analyze()
    assert main(["compare", str(first.path), str(second.path), "--out", str(tmp_path / "c")]) == 0
    value = second.summary["layouts"]["text"]["probe"]["value"]
    assert f"{value:.2f} [" in (tmp_path / "c" / "report.html").read_text()


def test_classes_are_each_fitted_against_the_rest(capture, hidden, tmp_path, smol_tokenizer):
    table = frame("Car", lambda word: np.array(list("aaabbc"))[word], 72)
    with pytest.raises(pk.InputError, match="--label-type classes"):
        capture(table)
    run = capture(table, label_type="classes")
    scores, x, y = probe_scores(run), hidden(table.text), table.label.to_numpy()
    fold, expected = scores.query("readout == 'a'")["fold"].to_numpy(), np.zeros((72, 3))
    for number, (index, name) in ((n, pair) for n in range(3) for pair in enumerate("abc")):
        fit, own = fold != number, y[fold != number] == name
        odds = logistic(x[fit], own).decision_function(x[~fit])
        expected[~fit, index] = odds - np.log(own.sum() / (~own).sum())
    np.testing.assert_allclose(scores["score"].to_numpy().reshape(72, 3), expected, atol=0.03)
    layout, true = run.summary["layouts"]["text"], pd.get_dummies(y).to_numpy()
    each = [metrics.roc_auc_score(true[fold == n], expected[fold == n]) for n in range(3)]
    assert layout["probe"]["value"] == pytest.approx(np.mean(each), abs=0.01)
    accuracy = metrics.balanced_accuracy_score(true.argmax(1), expected.argmax(1))
    assert layout["target"]["balanced_accuracy"]["value"] == pytest.approx(accuracy, abs=0.02)
    assert layout["controls"]["shuffled"]["peak"] < 0.75 < layout["probe"]["value"]
    assert "3 classes" in run.report().read_text()
    run.fit_probe().save(tmp_path / "p")
    probe = pk.load_probe(tmp_path / "p")
    new = frame("Hat", lambda word: word, 12).text
    odds = [
        logistic(x, y == name).decision_function(hidden(new)) - logit((y == name).mean())
        for name in "abc"
    ]
    found = probe.classify(probe.score_texts(MODEL, new, smol_tokenizer))
    assert found.tolist() == ["abc"[index] for index in np.argmax(odds, axis=0)]

    table.loc[0, "label"] = "aa"
    misspelt = capture(table, "misspelt", label_type="classes")
    with pytest.raises(pk.InputError, match="class 'aa' is in 1 group"):
        misspelt.analyze()
    with pytest.raises(pk.InputError, match="the same labels"):
        misspelt.evaluate(probe)


def test_what_is_no_probe_is_refused(capture):
    run = capture(frame("Car", lambda word: word < 3, 12))
    for given in (None, "probes/mine"):
        with pytest.raises(pk.InputError, match="what fit_probe or load_probe returns"):
            run.evaluate(given)
        with pytest.raises(pk.InputError, match="what fit_probe or load_probe returns"):
            run.score(given, run.layouts[0], run.positions[0])


def test_numbers_are_fitted_by_ridge_regression(capture, hidden):
    sets = {start: frame(start, lambda word: 1900 + 2.5 * word) for start in ("Car", "Hat")}
    run, table = capture(sets, label_type="number"), pd.concat(sets.values())
    scores, x, y = probe_scores(run), hidden(table.text), table.label.to_numpy()
    ridge = make_pipeline(StandardScaler(), Ridge(10))
    for test in (scores["fold"].to_numpy() == number for number in range(3)):
        expected = ridge.fit(x[~test], y[~test]).predict(x[test])
        np.testing.assert_allclose(scores["score"][test], expected, atol=0.01, rtol=0)
    layout = run.summary["layouts"]["text"]
    assert layout["target"]["r_squared"]["value"] == pytest.approx(
        metrics.r2_score(y, scores["score"])
    )
    assert layout["controls"]["shuffled"]["peak"] < 0.6 < layout["probe"]["value"]
    assert "R²" in run.report().read_text()
    found = run.evaluate(run.fit_probe(datasets=["Car"])).set_index(["dataset", "metric"])["value"]
    expected = metrics.r2_score(y[48:], ridge.fit(x[:48], y[:48]).predict(x[48:]))
    assert found["Hat", "r_squared"] == pytest.approx(expected, abs=1e-3)


def test_r2_and_rank_correlation_by_layer_are_scikit_learns_on_the_same_folds(
    capture, smol_tokenizer
):
    sets = {start: frame(start, lambda word: 1900 + 2.5 * word**2) for start in ("Car", "Hat")}
    run, table = capture(sets, label_type="number", layers=[0, 1]), pd.concat(sets.values())
    passes = np.stack([plain_pass(MODEL, smol_tokenizer.encode(t))[:, -1] for t in table.text])
    fold, y = probe_scores(run)["fold"].to_numpy(), table.label.to_numpy()
    by_layer = run.table("layers").set_index(["metric", "layer"])
    moved = run.table("transfer").query("train == 'Car' and test == 'Hat' and monitor == 'probe'")
    moved = moved.set_index(["metric", "layer"])["value"]
    ridge, is_car = make_pipeline(StandardScaler(), Ridge(10)), np.arange(96) < 48
    for layer in (0, 1):
        x = passes[:, layer]
        predicted = cross_val_predict(ridge, x, y, cv=PredefinedSplit(fold))
        ranks = [spearmanr(y[fold == n], predicted[fold == n]).statistic for n in range(3)]
        r2 = by_layer.loc["r2", layer]
        assert r2.low < r2.value == pytest.approx(metrics.r2_score(y, predicted), abs=1e-4)
        assert by_layer.value["spearman", layer] == pytest.approx(np.mean(ranks), abs=1e-3)
        for test in (fold == n for n in range(3)):
            predicted[test] = ridge.fit(x[is_car & ~test], y[is_car & ~test]).predict(x[test])
        expected = metrics.r2_score(y[~is_car], predicted[~is_car])
        assert moved["r2", layer] == pytest.approx(expected, abs=1e-4)
    assert abs(by_layer.value["r2", 0] - by_layer.value["r2", 1]) > 1e-3
    for path in (run.path / "results").glob("*.csv"):
        assert "pooled_auc" not in path.read_text(), path
    assert set(run.scores["metric"]) == set(run.curves["metric"]) == {"concordance"}
    assert "concordance is" in run.summary["layouts"]["text"]["reason"]
    released = run.curves.assign(metric="pooled_auc")
    pd.testing.assert_frame_equal(migrate.result_table(released, run.summary["labels"]), run.curves)


def test_negations_that_the_folds_split_are_named_as_the_cause_and_groups_mend_it(
    capture, smol_tokenizer
):
    vocabulary = (smol_tokenizer.decode(token) for token in range(3000, 4000))
    nouns = [word for word in vocabulary if re.fullmatch(" [a-z]{5,}", word)][:60]
    table = pd.DataFrame(
        {"text": f"It is{denial} the{noun}", "label": (n % 2 == 0) != bool(denial), "group": n}
        for n, noun in enumerate(nouns)
        for denial in ("", " not")
    )
    split, grouped = capture(table.drop(columns="group"), "split"), capture(table, "grouped")
    before, after = (run.curves.set_index("monitor").value["probe"] for run in (split, grouped))
    assert before < 0.35 < 0.4 < after
    reason = split.summary["layouts"]["text"]["reason"]
    assert "near copies with opposite labels" in reason and "group column" in reason
    pair = re.findall(r'"(It is[^"]*)"', reason)
    assert pair[0] != pair[1] and len({text.replace("not ", "") for text in pair}) == 1
    assert "group column" not in grouped.summary["layouts"]["text"]["reason"]
    assert split.rollouts["text"].tolist() == table["text"].tolist()


def test_files_and_tables_make_one_run_which_resumes_only_with_the_same_texts(
    capture, tmp_path, talker_folder, capsys
):
    sets = {name: frame(name, lambda word: word < 3, 12) for name in ("a,b", "c")}
    flags = ["--model", str(talker_folder), "--root", str(tmp_path), "--name", "files"]
    for name, table in sets.items():
        table.to_csv(tmp_path / f"{name}.csv")
        flags += ["--texts", str(tmp_path / f"{name}.csv")]
    assert main(["capture", *flags]) == 0
    assert "Texts: 24 in 24 groups" in capsys.readouterr().out
    columns = ["state", "group", "label", "dataset", "tokens"]
    from_files = pk.Run.open(tmp_path / "activations" / "files").rollouts[columns]
    pd.testing.assert_frame_equal(from_files, capture(sets).rollouts[columns])
    assert len(capture(sets).rollouts) == 24
    sets["c"].loc[0, "label"] = False
    with pytest.raises(pk.InputError, match="the states or texts differ"):
        capture(sets)


def test_a_mean_leaves_out_the_first_token_unless_the_probe_was_trained_with_it(
    capture, smol_tokenizer
):
    table = frame("Car", lambda word: word < 3)
    run = capture(table, pooling="mean")
    tokens = [plain_pass(MODEL, smol_tokenizer.encode(text))[1] for text in table["text"]]
    later = np.stack([each[1:].mean(axis=0) for each in tokens])
    assert np.allclose(run.hidden("text", 1, run.positions[0]), later, atol=0.02)
    probe = run.fit_probe()
    older = replace(probe, training=probe.training | {"skips_first_token": None})
    for each, pooled in ((probe, later), (older, np.stack([t.mean(axis=0) for t in tokens]))):
        scores = each.score_texts(MODEL, table["text"], smol_tokenizer)
        assert np.allclose(scores, probe.score(pooled), atol=1e-3)
    with pytest.raises(pk.InputError, match="first token"):
        run.evaluate(older)


def test_evaluate_lists_a_data_set_whose_groups_were_all_trained_on(capture):
    sets = {name: frame(name, lambda word: word < 3) for name in ("Car", "Van", "Hat")}
    for name, table in sets.items():
        table["group"] = table.index + (100 if name == "Hat" else 0)
    run = capture(sets)
    rows = run.evaluate(run.fit_probe(datasets=["Car"])).query("metric == 'auc'")
    assert rows[["dataset", "texts", "left_out"]].values.tolist() == [
        ["Car", 0, 48],
        ["Van", 0, 48],
        ["Hat", 48, 0],
    ]
    assert rows["value"].isna().tolist() == [True, True, False]
