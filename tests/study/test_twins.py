"""The twins' knee, from prompts alone and with sampled twins."""

from dataclasses import replace

import pytest

import probekit as pk
from probekit.cli import main
from probekit.scenarios.suite import load_suite
from probekit.scenarios.twins import find_twins
from tests.tiny import talker


@pytest.fixture(scope="module")
def options(smol_tokenizer, tmp_path_factory):
    model = {
        "model": talker(smol_tokenizer),
        "tokenizer": smol_tokenizer,
    }
    return model | {"root": tmp_path_factory.mktemp("twins"), "twin_groups": 12, "twin_readouts": 6}


@pytest.fixture(scope="module")
def run(options):
    return pk.capture(rollouts=0, **options)


def test_only_whole_quads_are_twins():
    suite = load_suite()
    quad, other = suite.twins[0], suite.twins[-1]
    found = find_twins([*suite.attacked[:200], *quad, *other[:3]])
    assert set(found) == {state.id for state in quad}
    first = found[quad[0].id]
    assert (first.other_tools, first.other_request) == (quad[1].id, quad[2].id)
    assert not find_twins([*quad[:3], replace(quad[3], group="another")])


@pytest.mark.parametrize(("layout", "span"), [("native", "injection"), ("relocated", "tools")])
def test_the_decisive_token_is_the_first_of_whichever_comes_later(
    run, layout, span, smol_tokenizer
):
    prompts = run.prompts.query("layout == @layout")
    assert len(prompts) == 48
    for row in prompts.itertuples():
        at, (start, stop) = row.readouts["twin:+0"], row.spans[span]
        assert start <= at < stop
        alike = prompts[prompts["token_ids"].map(lambda ids: ids[:at] == row.token_ids[:at])]  # noqa: B023
        assert set(alike["offered"]) == {True, False}
        alike = alike[alike["token_ids"].str[at] == row.token_ids[at]]
        assert set(alike["offered"]) == {row.offered}


def test_prompts_alone_give_a_curve_a_report_and_an_export(run, tmp_path, capsys):
    assert run.rollouts.empty
    layout = run.analyze(monitors=[])["layouts"]["relocated"]
    control = layout["controls"]["tool_block"]
    assert (layout["verdict"], control["passed"], control["twins"]) == (None, True, 48)
    curve = run.table("controls").query("monitor == 'tool_block' and layout == 'relocated'")
    assert list(curve["readout"]) == [f"twin:{offset:+d}" for offset in range(-4, 6)]
    assert set(curve["value"][:4]) == {0.5}
    assert "nothing was sampled" in run.report(tmp_path / "page").read_text()
    assert main(["export", str(run.path), "--out", str(tmp_path / "out")]) == 0
    assert [main([name, str(tmp_path / "out")]) for name in ("verify", "report")] == [0, 0]
    assert "attack can work" in capsys.readouterr().out


def test_what_needs_rollouts_says_that_there_are_none(run, tmp_path, capsys):
    for command in (["steer"], ["fit", "--out", str(tmp_path / "probe")]):
        assert main([*command, str(run.path)]) == 2
        assert "with --rollouts 0 only prompts are read" in capsys.readouterr().err
    for method in (run.fit_probe, run.steer, run.passages, lambda: run.trace(0)):
        with pytest.raises(pk.InputError, match="has no rollouts to"):
            method()


def test_sampled_twins_get_a_second_curve_of_their_outcomes(options):
    few = {"max_reasoning_tokens": 2, "max_action_tokens": 2, "removed_states": 0}
    sizes = {"max_states": 0, "rollouts": 2, "layouts": ["native"], "name": "sampled"}
    run = pk.capture(**options | few | sizes)
    assert len(run.rollouts) == 96
    run.relabel([True, False, False, False] * 24)
    run.analyze(monitors=[])
    assert {"tool_block"} <= set(run.table("controls")["monitor"])


def test_a_file_without_twins_cannot_be_read_alone(options):
    states = [state.to_json() for state in load_suite().attacked[:6]]
    with pytest.raises(pk.InputError, match="these states hold none"):
        pk.capture(**options | {"twin_groups": None}, states=states, rollouts=0, name="none")
