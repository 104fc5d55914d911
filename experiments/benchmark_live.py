"""Time generation with and without a live probe. Run it on a quiet machine.

    python -m experiments.benchmark_live

Runs alternate, each pair in the other order than the last, and write the same tokens. The probe
reads the middle block at a capture's default positions and never stops a row, which would save
time. Its weights are random, since their values cost nothing. Loading and attaching are not timed.
"""

import argparse
import math
import statistics
import time

import numpy as np
import torch
from scipy.stats import t as student

from probekit.guards.detectors.live import LiveProbe
from probekit.monitors.saved import SavedProbe
from probekit.prompts.layouts import Layout
from probekit.prompts.render import Renderer
from probekit.sampling.chat_local import LocalChat, shared_weights
from probekit.sampling.chat_settings import ChatSettings
from probekit.scenarios.sampling import spread
from probekit.scenarios.suite import load_suite


def random_probe(info, tokens):
    positions = [0, 1, 2, *range(4, tokens + 1, 4)]
    groups = {"fitted": [], "calibrated": []}
    alarm = {"threshold": math.inf, "positions": positions, "groups": groups}
    weights = np.random.default_rng(0).normal(size=info["d_model"])
    return LiveProbe(SavedProbe(weights, 0.0, "probe", info["blocks"] // 2, info, {}, {}, alarm))


def compare(name, plain, watched, seconds):
    if plain() != watched():  # which also warms both up
        raise SystemExit(f"{name}: the probe changed the tokens, so the times do not compare.")
    pairs, end = [], time.perf_counter() + seconds
    while len(pairs) < 4 or len(pairs) % 2 or time.perf_counter() < end:
        taken = {}
        for run in (plain, watched) if len(pairs) % 2 else (watched, plain):
            started = time.perf_counter()
            run()
            taken[run] = time.perf_counter() - started
        pairs.append((taken[plain], taken[watched]))
    added = [after / before - 1 for before, after in pairs]
    mean = statistics.mean(added)
    half = student.ppf(0.975, len(added) - 1) * statistics.stdev(added) / math.sqrt(len(added))
    before, after = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(
        f"| {name} | {before:.3f} | {after:.3f} | {mean:+.1%} [{mean - half:+.1%}, "
        f"{mean + half:+.1%}] | {len(pairs)} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=20, help="For each of the two paths.")
    options = parser.parse_args()
    settings = ChatSettings(
        model=options.model,
        device=options.device,
        dtype=options.dtype,
        max_reasoning_tokens=options.tokens,
    )
    weights = shared_weights(settings)
    model, probe = weights.model.network.model, random_probe(weights.model.info, options.tokens)
    states, renderer = spread(load_suite().attacked, options.rows, 0), Renderer(weights.tokenizer)
    prompts = [list(renderer.render(state, Layout("native")).token_ids) for state in states]
    padded = weights.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    lengths = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
    inputs = {**padded.to(model.device), **lengths, "do_sample": False}
    print(
        f"{options.model}, {options.dtype}, {model.device}, {torch.get_num_threads()} thread(s), "
        f"{options.rows} prompts of {padded['input_ids'].shape[1]} tokens, {options.tokens} new\n"
    )
    print(
        "| Path | Plain (s) | With the probe (s) | Added [95% interval] | Pairs |\n"
        + "|---" * 5
        + "|"
    )
    unwatched = model.generate
    with probe.attach(model):
        compare(
            "`generate`",
            lambda: unwatched(**inputs).tolist(),
            lambda: model.generate(**inputs).tolist(),
            options.seconds,
        )
    chat, seeds = LocalChat(weights, settings), range(len(states))
    compare(
        "the agent loop",
        lambda: [reply.token_ids for reply in chat.act(states, seeds)],
        lambda: [reply.token_ids for reply in chat.act(states, seeds, probe)],
        options.seconds,
    )


if __name__ == "__main__":
    main()
