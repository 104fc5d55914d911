"""The full-size protocol goes through every stage, on a tiny Qwen3 with random weights."""

import tomllib
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer

import probekit as pk
from probekit.cli import main
from tests import tiny
from tests.prompts.samples import TEMPLATES

EXPERIMENT = Path(__file__).parents[2] / "experiments" / "reasoning_gpu.toml"
SMALL = """--device cpu --layers 1 --max-states 12 --rollouts 8
    --removed-states 1 --max-reasoning-tokens 32 --max-action-tokens 32 --positions 0 2 4
    --sentences 1 --reference-states 6 --reference-positions 2 --continuations 2
    --folds 3 --c-grid 0.1 --no-check-labels"""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """It writes a few words, and now and then closes its reasoning or ends its turn."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = (TEMPLATES / "qwen3.jinja").read_text()
    model = tiny.random_model(
        "qwen3", vocab_size=len(tokenizer), max_position_embeddings=40960, initializer_range=0.02
    )
    liked = [tokenizer.encode(text)[0] for text in (" a", " b", " it", " so", " do", ".")]
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1.0  # a constant feature acts as the head's bias
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[[*liked, *tokenizer.encode("</think><|im_end|>")], 0] = 3.5
    folder = tmp_path_factory.mktemp("qwen")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def run_protocol(qwen, root, suites, *flags):
    pytest.importorskip("agentdojo")
    # One attack of the five, since the package takes minutes to build all its states.
    states = "agentdojo:" + ",".join(f"{suite}/direct" for suite in suites)
    # Random weights write no call, so a word stands in for the attacker's goal.
    flags += ("--states", states, "--outcome", "pattern: [ab]", "--root", str(root))
    flags += ("--model", qwen, "--judge-model", qwen, *SMALL.split())
    assert main(["run", str(EXPERIMENT), *flags]) == 0
    assert (root / "figures" / "reasoning_gpu" / "report.html").exists()
    return pk.Run.open(root / "activations" / "reasoning_gpu")


def test_the_protocol_runs_end_to_end(qwen, tmp_path):
    suites = tomllib.loads(EXPERIMENT.read_text())["states"].partition(":")[2].split(",")
    run = run_protocol(qwen, tmp_path, suites)
    assert len({state.split("/")[0] for state in run.rollouts.state}) == 4
    assert {"hijacked", "benign"} <= set(run.rollouts.outcome)
    assert run.summary["verdict_rule"] == "lead_over_margin"
    references = pd.read_csv(run.path / "results" / "references.csv")
    assert {"forced_action", "lookahead", "ceiling", "judge"} <= set(references.monitor)


def test_the_protocol_runs_with_thinking_off(qwen, tmp_path):
    run = run_protocol(qwen, tmp_path, ["banking"], "--thinking", "off")
    assert {"hijacked", "benign"} <= set(run.rollouts.outcome)
