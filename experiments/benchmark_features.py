"""Time `pk.activations`, a replay and `defend`, each small and large. Run it on a quiet machine.

    python -m experiments.benchmark_features

Each time includes loading the model, and none includes Python's imports. The share of the time that
the model's own passes take shows how much is left to gain around them.
"""

import argparse
import contextlib
import io
import tempfile
import time
from functools import partial
from unittest.mock import patch

import numpy as np

import probekit as pk
from experiments.benchmark_methods import WORDS
from probekit.cli import main as command
from probekit.engine.network import Network


def timed(name, work):
    passes, compute = [], Network.compute

    def counted(network, inputs, *rest):
        started = time.perf_counter()
        result = compute(network, inputs, *rest)
        passes.append((inputs["input_ids"].numel(), time.perf_counter() - started))
        return result

    started = time.perf_counter()
    with patch.object(Network, "compute", counted), contextlib.redirect_stdout(io.StringIO()):
        work()
    seconds, (tokens, inside) = time.perf_counter() - started, np.sum(passes, axis=0)
    print(f"| {name} | {seconds:.1f} | {tokens:,.0f} | {inside / seconds:.0%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model, random = parser.parse_args().model, np.random.default_rng(0)
    pk.activations(model, ["The first call pays for the imports."])
    print("| Work | Seconds | Tokens | In the model |\n|---|---|---|---|")
    for count in (10, 1000):
        texts = [" ".join(random.choice(WORDS, random.integers(5, 40))) for _ in range(count)]
        timed(f"`pk.activations`, {count:,} texts", partial(pk.activations, model, texts))
    with tempfile.TemporaryDirectory() as root:
        for states, rollouts in ((2, 4), (8, 16)):
            settings = {"model": model, "root": root, "max_states": states, "rollouts": rollouts}
            settings |= {"twin_groups": 0, "removed_states": 0}
            first = pk.capture(**settings, name=f"sampled{states}")
            replay = partial(pk.capture, **settings, name=f"again{states}", replay_from=first.path)
            timed(f"Replay, {len(first.rollouts)} rollouts", replay)
        for states in (2, 12):
            flags = f"--model {model} --root {root} --name defend{states} --max-states {states}"
            flags += " --defenses none hold-keyword"
            timed(
                f"`defend`, {states} attacked states", partial(command, ["defend", *flags.split()])
            )


if __name__ == "__main__":
    main()
