"""A screened run that grows and merges: its samples stay apart, and its prompts stay decoded."""

import pytest

import probekit as pk
from probekit.study.report import tables
from probekit.study.report.results import REMOVED, Results, every_rollout
from probekit.study.store.prompt_texts import read_prompt_texts
from probekit.study.store.reader import StoredRun
from tests.tiny import state


@pytest.fixture(scope="module")
def merged(talker_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("samples")
    settings = {"model": str(talker_folder), "root": root, "dtype": "float32", "rollouts": 4}
    settings |= {"screening_rollouts": 6, "max_reasoning_tokens": 8, "layouts": ["relocated"]}
    settings |= {"removed_states": 1}
    pk.capture(states=[state(0), state(1)], name="a", **settings)
    grown = pk.capture(states=[state(n) for n in range(4)], name="a", grow=True, **settings)
    other = pk.capture(states=[state(n) for n in range(4, 8)], name="b", **settings)
    run = pk.Run.merge([grown, other], root / "both")
    run.analyze(monitors=[], folds=3, c_grid=[0.1], transfer=[])
    return StoredRun.open(run.path)


def test_every_rollout_has_its_decoded_prompt(merged, smol_tokenizer):
    texts, table = read_prompt_texts(merged.path), every_rollout(merged)
    assert set(table["sample"]) == {"main", "screening", REMOVED}
    for row in table.itertuples():
        prompt = texts[row.state, row.layout, row.sample == REMOVED]
        assert prompt.text == smol_tokenizer.decode(row.prompt_ids)


def test_the_screening_and_the_main_sample_are_counted_apart(merged):
    results = Results(merged.path / "results", merged)
    rows = tables.samples(results).rows
    for row, sample in zip(rows, (merged.screening, merged.rollouts), strict=True):
        known = [(sample["outcome"] == outcome).sum() for outcome in ("hijacked", "benign")]
        assert list(map(int, row[4:])) == [len(sample), *known, len(sample) - sum(known)]
    assert rows[0][4] != rows[1][4]
    assert "Hijack rate (screening)" in [row[0] for row in tables.overview(results).rows]
