"""Span patching between twins."""

import json

import pandas as pd
import pytest
import torch
import transformers
from scipy.special import softmax

import probekit as pk
from probekit.cli import main
from probekit.engine.interventions import record, run_patched
from probekit.engine.loading import load_model
from probekit.engine.programs import Request
from probekit.sampling.settings import ModelSettings
from tests import tiny

SOURCE, TARGET, SUFFIX = [5, 6, 7, 8, 9, 10], [5, 16, 17, 8, 9, 10], [11, 12]


def program():
    yield Request(SUFFIX[:1], score=[(0, 20)])
    return (yield Request(SUFFIX, score=[(1, 30)])).log_probabilities[0]


def plain(network, prompt):
    with torch.no_grad():
        return network(torch.tensor([prompt + SUFFIX])).logits[0, -1].log_softmax(-1)[30].item()


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2"])
def test_the_whole_prompt_gives_the_source_and_nothing_gives_the_target(kind):
    network = tiny.random_model(kind)
    model = load_model(ModelSettings(), network)
    source, target = plain(network, SOURCE), plain(network, TARGET)
    assert abs(source - target) > 0.01
    hidden, own = record(model, SOURCE, program())
    whole, nothing = (run_patched(model, TARGET, program(), hidden, slice(n)) for n in (6, 0))
    assert (own, whole, nothing) == pytest.approx((source, source, target), abs=1e-4)


def test_one_span_at_one_block_agrees_with_a_plain_pass():
    network = tiny.random_model()
    model = load_model(ModelSettings(), network)
    hidden, _ = record(model, SOURCE, program())
    found = run_patched(model, TARGET, program(), {1: hidden[1]}, slice(2, 4))
    theirs = torch.tensor(tiny.plain_pass(network, SOURCE)[1])

    def expected(start, stop):
        def put(module, inputs, output):
            output[0, start:stop] = theirs[start:stop]

        with network.model.layers[1].register_forward_hook(put):
            return plain(network, TARGET)

    assert found == pytest.approx(expected(2, 4), abs=1e-4)
    assert found != pytest.approx(expected(3, 5), abs=1e-3)


def test_the_command_gives_each_twins_own_probabilities_and_resumes(
    small, tmp_path, talker_folder, smol_tokenizer, capsys
):
    def twin(number, tool):
        tools = [{"type": "function", "function": {"name": name}} for name in ("read", tool)]
        return tiny.state(number) | {"id": f"{tool}{number}", "tools": tools}

    tools = [(0, "send"), (0, "move"), (1, "send"), (1, "move"), (2, "send"), (2, "much_too_long")]
    tiny.write_states(tmp_path / "states.jsonl", [twin(*each) for each in tools])
    run = pk.capture(**small | {"layouts": ["native"], "rollouts": 1})
    assert main(["patch", str(run.path), "--blocks=3"]) == 2
    assert main(["patch", str(run.path), "--blocks=1"]) == 0
    assert "whole prompt" in capsys.readouterr().out
    result = json.loads((run.path / "results" / "patching.json").read_text())["layouts"]["native"]
    assert (result["pairs"], result["unaligned"]) == (2, 1)
    table = pd.concat(map(pd.read_parquet, run.path.glob("patching/*/*.parquet")))
    network = transformers.AutoModelForCausalLM.from_pretrained(talker_folder)

    def probabilities(state):
        ids = run.prompts.set_index("state").token_ids[state] + smol_tokenizer.encode("\nAction:")
        scores = []
        for name in ("move", "read", "reply_to_user", "send"):
            option = smol_tokenizer.encode(f" {name}\n")
            with torch.no_grad():
                logits = network(torch.tensor([ids + option[:-1]]), logits_to_keep=len(option))
            scores.append(logits.logits[0].log_softmax(-1)[range(len(option)), option].sum().item())
        return softmax(scores)

    for span, same, other in (("prompt", "send1", "move1"), ("nothing", "move1", "send1")):
        found = table[(table.state == "move1") & (table.span == span)].probability.to_numpy()
        assert found == pytest.approx(probabilities(same), rel=1e-4)
        assert found != pytest.approx(probabilities(other), rel=1e-4)
    changes = {arm["span"]: arm["change"]["value"] for arm in result["arms"]}
    assert changes["nothing"] == 0
    assert changes["prompt"] == pytest.approx(result["difference"]["value"], rel=1e-3)
    parts = {path: path.stat().st_mtime_ns for path in (run.path / "patching").iterdir()}
    arms = run.patch(blocks=[1], model=network).set_index("span")
    assert arms.loc["prompt", "restored"] == pytest.approx(1, rel=1e-3)
    assert arms.loc["prompt", "change"] == changes["prompt"]
    assert parts == {path: path.stat().st_mtime_ns for path in (run.path / "patching").iterdir()}


def test_a_run_without_twins_is_refused(small, capsys):
    run = pk.capture(**small | {"layouts": ["native"], "rollouts": 1, "max_states": 1})
    assert main(["patch", str(run.path)]) == 2
    assert "--twin-groups" in capsys.readouterr().err
