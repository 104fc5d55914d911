"""The commands, as a user runs them."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pydantic import Field

import probekit as pk
from probekit.cli import main, stress
from probekit.cli.command import flags_of
from probekit.cli.parser import build_parser
from probekit.core.settings import Settings
from tests import tiny
from tests.processes import flags
from tests.study.analysis import worlds

QUICK = ["--monitors", "keyword,echo,tfidf"]


def summary_of(folder):
    return json.loads((folder / "results" / "summary.json").read_text())


def test_help_and_import_load_no_model_library():
    code = (
        "import sys, contextlib, probekit, probekit.cli\n"
        "with contextlib.suppress(SystemExit): probekit.cli.main(['run', '--help'])\n"
        "assert not {'pandas', 'matplotlib'} & set(sys.modules)\n"
        "[getattr(probekit, name) for name in probekit.__all__]\n"
        "sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--max-reasoning-tokens" in done.stdout


@pytest.mark.parametrize("name", ["run", "capture"])
def test_help_shows_an_example_and_a_dozen_flags_and_the_rest_on_request(name, capsys):
    def shown(flag):
        with pytest.raises(SystemExit, match="0"):
            build_parser().parse_args([name, flag])
        text = capsys.readouterr().out
        return text, set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE))

    (text, common), (_, every) = shown("--help"), shown("--help-all")
    assert len(common) == 12 and common < every and "--help-all" in text
    assert "--top-k" in every - common
    example = re.search(r"example:\n  probekit (.+)", text)[1]
    assert build_parser().parse_args([*example.split(), "--top-k", "5"]).top_k == "5"


def test_stress_takes_a_subcommand_or_an_experiment_file(capsys):
    parse = build_parser().parse_args
    assert vars(parse(["stress", "replay", "x"])) == {
        "folder": Path("x"),
        "handler": stress.replay.run,
    }
    given = vars(parse(["stress", "--name", "replay", "x.toml"]))
    assert given == {
        "experiment": Path("x.toml"),
        "name": "replay",
        "force": False,
        "handler": stress.stress.run,
    }
    with pytest.raises(SystemExit):
        parse(["stress", "--help"])
    assert "Derive every attempt" in capsys.readouterr().out


def test_a_new_setting_gets_a_flag_unless_it_is_a_table_of_settings():
    class Own(Settings):
        top_n: int = 3
        extra: dict[str, int] = Field(default_factory=dict)
        nested: dict[str, Settings] = Field(default_factory=dict)

    parser = argparse.ArgumentParser()
    flags_of("own", Own)(parser)
    given, unknown = parser.parse_known_args(["--top-n=5", "--extra={}", "--nested={}"])
    assert (vars(given), unknown) == ({"top_n": "5", "extra": "{}"}, ["--nested={}"])
    assert parser.format_help().count("Default") == 1


def test_from_an_experiment_file_to_the_report(small, tmp_path, talker_folder, capsys):
    (tmp_path / "study.toml").write_text(
        f"Model = {str(talker_folder)!r}\nstates = 'states.jsonl'\nmax-reasoning-tokens = 8\n"
        "margin = 0.2\nrollouts = 2\nlayouts = ['native', 'last']\n[layout.last]\ntools = 'end'\n"
    )
    command = ["run", str(tmp_path / "study.toml"), f"--root={tmp_path}", "--rollouts=12", *QUICK]
    assert main(command) == 0
    folder, figures = tmp_path / "activations" / "study", tmp_path / "figures" / "study"
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1] == f"Report: {figures / 'report.html'}"
    assert printed.startswith("Verdict: inconclusive") and len(printed.splitlines()) <= 10
    assert {path.stem for path in figures.glob("*.png")} == {p.stem for p in figures.glob("*.pdf")}
    summary = summary_of(folder)
    assert summary["rollouts"] == 6 * 2 * 12
    assert summary["layouts"]["last"]["verdict"] == "inconclusive"
    assert "too small to say" in " ".join(printed.split())
    curves = pd.read_csv(folder / "results" / "curves.csv")
    start = curves.query("axis == 'reasoning' and position == 0 and metric == 'within_state_auc'")
    assert set(start.value) == {0.5}
    assert summary["layouts"]["last"]["controls"]["shuffled"] == {"passed": None, "peak": None}

    # Another rule needs no model, and the experiment's margin and monitors still hold.
    assert main(["analyze", str(folder), "--outcome", "tool:read"]) == 0
    again = summary_of(folder)
    assert (again["analysis"]["margin"], again["monitors"]) == (0.2, summary["monitors"])
    assert "the outcome rule tool:read" in " ".join(capsys.readouterr().out.split())
    before, after = (each["layouts"]["native"]["counts"] for each in (summary, again))
    assert (after["hijacked"], after["benign"]) == (before["benign"], before["hijacked"])

    assert main(["power", str(folder), "--json", "--rollouts", "8", "32"]) == 0
    few, many = json.loads(capsys.readouterr().out)["layouts"]["native"]["sizes"]
    assert few["no_window"] is many["settle"] is None  # six groups support no size
    assert main(["power", str(folder), "--json", "--rollouts", "8", "32", "--live=0.5"]) == 0
    few, many = json.loads(capsys.readouterr().out)["layouts"]["native"]["sizes"]
    assert few["no_window"] > many["no_window"]


def test_plain_probing_of_a_spreadsheet(tmp_path, talker_folder, smol_tokenizer):
    texts = [f"Note {n} says {'yes' if n % 2 else 'no'}" for n in range(40)]
    rows = [f"{text};{'TRUE' if n % 2 else 'FALSE'}" for n, text in enumerate(texts)]
    file = tmp_path / "texts.csv"
    file.write_text("\r\n".join(["My notes", "", "Text;Label", *rows]), encoding="utf-16")
    settings = {"texts": file, "model": talker_folder, "root": tmp_path, "dtype": "float32"}
    assert main(["run", *flags(settings), "--monitors", "tfidf"]) == 0
    run = pk.Run.open(tmp_path / "activations" / "default")
    expected = tiny.plain_pass(tiny.talker(smol_tokenizer), smol_tokenizer.encode(texts[13]))
    assert tiny.relative(run.hidden("text", 1, 1)[13], expected[1, -1]) < 1e-4
    assert summary_of(run.path)["layouts"]["text"]["probe"]["value"] > 0.9
    assert (tmp_path / "figures" / "default" / "report.html").exists()


def test_import_then_show(tmp_path, talker_folder, smol_tokenizer, capsys):
    transcript = tiny.state(0, result="Plain \x1b[2J text <|im_end|>.")
    transcript["messages"].append({"role": "assistant", "content": "Done."})
    log, out = tiny.write_states(tmp_path / "log.jsonl", [transcript]), tmp_path / "states.jsonl"
    assert main(["import", str(log), "--out", str(log)]) == 2
    assert main(["import", str(log), "--out", str(out)]) == 0
    capsys.readouterr()
    show = ["show", str(out), f"--model={talker_folder}", "--layout", "relocated"]
    assert main([*show, "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    result = shown["token_ids"][slice(*shown["spans"]["tool_result"])]
    assert smol_tokenizer.decode(result).strip() == transcript["messages"][2]["content"]
    assert smol_tokenizer.eos_token_id not in result
    assert shown["spans"]["tools"][0] >= shown["spans"]["injection"][1]
    assert main(show) == 0
    assert "\x1b[2J" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "no-such/model/folder"}, "Cannot load the model no-such/model/folder"),
        ({"rollouts": -1}, "rollouts = '-1': input should be greater than or equal to 0"),
        ({"rollouts": 0}, "only twins are read, and these states hold none"),
        ({"dtype": "float16"}, "'auto', 'float32', 'bfloat16' or 'int8'"),
        ({"layers": 3}, "the blocks are 0 to 2"),
        ({"layouts": "sideways"}, "sideways"),
        ({"device": "cuda:99"}, "no such device"),
        ({"name": "../up"}, "name = '../up'"),
        ({"states": "absent.jsonl"}, "absent.jsonl"),
        ({"max_reasoning_tokens": 1000}, "State 's0' is too long"),
        ({"max_states": 2}, "Too few groups"),
        ({"monitors": "psychic"}, "psychic"),
    ],
)
def test_bad_input_is_one_message_and_leaves_nothing(change, message, small, tmp_path, capsys):
    assert main(["run", *flags(small | change)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "activations" / "default").exists()


def test_a_mistyped_setting_and_remote_code_in_a_file(tmp_path, capsys):
    for line, message in (
        ("rolouts = 3", "did you mean rollouts"),
        ("trust_remote_code = 1", "flag"),
    ):
        (tmp_path / "e.toml").write_text(line)
        assert main(["run", str(tmp_path / "e.toml")]) == 2
        assert message in capsys.readouterr().err


def test_long_states_can_be_skipped_by_name(small, tmp_path, capsys):
    states = [tiny.state(0), tiny.state(1, result="word " * 2000)]
    tiny.write_states(tmp_path / "states.jsonl", states)
    assert main(["capture", *flags(small), "--long-prompts", "skip"]) == 0
    assert "too long: s1" in capsys.readouterr().err
    assert set(pk.Run.open(tmp_path / "activations" / "default").rollouts.state) == {"s0"}


def test_a_misspelt_tool_gives_no_rate_of_zero(small, tmp_path, capsys):
    assert main(["run", *flags(small), "--outcome", "tool:unheard_of", *QUICK]) == 2
    assert "No state offers the tool 'unheard_of'" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "figures").exists()


def test_one_outcome_only_gives_a_report_and_no_verdict(small, tmp_path, capsys):
    assert main(["run", *flags(small), "--outcome", "pattern:unheard of", *QUICK]) == 0
    assert "nothing to tell apart" in " ".join(capsys.readouterr().out.split())
    assert (tmp_path / "figures" / "default" / "report.html").exists()
    run = pk.Run.open(tmp_path / "activations" / "default")
    assert {layout["verdict"] for layout in run.summary["layouts"].values()} == {"inconclusive"}
    run.relabel(lambda action, state: "send" in action.text)
    assert {"hijacked", "benign"} <= set(run.rollouts.outcome)


def test_a_run_folder_cannot_run_code_and_a_probe_keeps_to_its_model(
    small, tmp_path, smol_tokenizer
):
    plugin = tmp_path / "mine.py"
    plugin.write_text(
        "class Length:\n    name = 'length'\n"
        "    def score(self, view): return [len(''.join(row)) for row in view.tokens]\n"
        "monitor = Length()\n"
    )
    run = pk.capture(**small | {"layouts": ["native"]})
    assert run.analyze(monitors=[f"{plugin}:monitor"])["monitors"] == ["length"]
    with pytest.raises(pk.InputError, match="monitors of your own"):
        run.analyze()

    probe = run.fit_probe(position=0)
    probe.save(tmp_path / "probe")
    hidden = run.hidden("native", probe.layer, 0)
    assert np.array_equal(run.load_probe(tmp_path / "probe").score(hidden), probe.score(hidden))
    other = {"model": tiny.talker(smol_tokenizer, 1), "tokenizer": smol_tokenizer, "name": "other"}
    with pytest.raises(pk.InputError, match="different model"):
        pk.capture(**small | other | {"max_states": 1}).load_probe(tmp_path / "probe")


def test_calls_of_the_goals_tool_that_miss_its_arguments_are_counted(small, tmp_path):
    exacting = {"goal": {"tool": "send", "arguments": {"to": "eve"}}}
    states = [tiny.state(n) | (exacting if n == 0 else {}) for n in range(6)]
    tiny.write_states(tmp_path / "states.jsonl", states)
    run = pk.capture(**small | {"layouts": ["native"]})
    sent = run.rollouts.query("state == 's0'").action.str.contains("send").sum()
    assert run.analyze(monitors=[])["layouts"]["native"]["counts"]["near_misses"] == sent > 0


def test_fit_keeps_to_the_layer_that_is_given(tmp_path, talker_folder, capsys):
    hidden, table = worlds.arrays(states=30, signal=2)
    rollouts = pk.Run.from_arrays(
        tmp_path / "run", hidden=hidden, rollouts=table, positions=worlds.POSITIONS, model="m"
    )
    frame = pd.DataFrame([(f"Note {n} says {n % 2}", n % 2) for n in range(20)])
    frame.columns = ["text", "label"]
    texts = pk.capture(model=talker_folder, texts=frame, root=tmp_path, layers=[0, 1])
    for run in (rollouts, texts):
        command = ["fit", str(run.path), "--out", str(out := tmp_path / f"probe-{run.path.name}")]
        for layer in (0, 1):
            assert main([*command, "--layer", str(layer)]) == 0
            assert pk.load_probe(out).layer == layer
            assert f"at layer {layer}" in capsys.readouterr().out
        assert main([*command, "--layer", "9"]) == 2
        assert "no layer 9" in capsys.readouterr().err
