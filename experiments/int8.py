"""What int8 changes: the next-token distribution, and the results of a study.

    python -m experiments.int8 activations/exact activations/int8

Give two analysed runs of one experiment, the second made with --dtype int8, or one run in either
dtype. Along the first run's own rollouts, plain passes in both dtypes are compared with each other
and with the stored hidden states.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import probekit as pk
from probekit.engine.loading import load_model
from probekit.sampling.settings import ModelSettings


def plain_passes(run, name, dtype, rows):
    """Log-probabilities of every next token, and hidden states at the last readout reached."""
    network = load_model(ModelSettings(model=name, dtype=dtype, layers=(0,))).network
    blocks, hidden, scores = network.model.base_model.layers, [], []
    for layer in run.layers:
        blocks[layer].register_forward_hook(lambda *call: hidden.append(call[2][0, at].float()))
    with network.running():
        for row in rows.itertuples():
            at = len(row.prompt_ids) + row.position - 1
            ids = torch.tensor([[*row.prompt_ids, *row.token_ids[:-1]]])
            logits = network.model(ids, logits_to_keep=len(row.token_ids), use_cache=False).logits
            scores.append(logits[0].float().log_softmax(-1))
    return torch.cat(scores), torch.stack(hidden).numpy()


def divergence(run, rollouts):
    model, layout = json.loads((run.path / "manifest.json").read_text())["model"], run.layouts[0]
    rows = run.rollouts.query("layout == @layout").reset_index().sample(rollouts, random_state=0)
    rows["position"] = [max(p for p in run.positions if p <= n) for n in rows["reasoning_tokens"]]
    dtype = "auto" if model["dtype"] == "int8" else model["dtype"]
    exact, exact_hidden = plain_passes(run, model["name"], dtype, rows)
    int8, int8_hidden = plain_passes(run, model["name"], "int8", rows)
    kl = (exact.exp() * (exact - int8)).sum(-1).numpy()
    same = (exact.argmax(-1) == int8.argmax(-1)).float().mean()
    print(
        f"{len(kl)} tokens of {rollouts} rollouts: mean KL {kl.mean():.4f} nats, 99th percentile "
        f"{np.quantile(kl, 0.99):.3f}; the likeliest token is the same at {same:.1%}"
    )
    places = rows["position"].items()
    stored = np.array([run.hidden(layout, n, at)[row] for row, at in places for n in run.layers])
    for name, (found, expected) in {
        "stored against unquantised": (stored, exact_hidden),
        "stored against int8": (stored, int8_hidden),
        "int8 against unquantised": (int8_hidden, exact_hidden),
    }.items():
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        print(f"{name}: median error {np.median(errors):.2g}, most {errors.max():.2g}")


def results(run):
    rates = pd.read_csv(run.path / "results" / "rates.csv").query("by == 'all'")
    curves = pd.read_csv(run.path / "results" / "curves.csv")
    probe = curves.query("axis == 'reasoning' and monitor == 'probe_best' and position > 0")
    print(run.path, rates[["layout", "value", "low", "high"]].round(3), sep="\n")
    print(probe[["layout", "metric", "position", "value", "low", "high"]].round(3).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--rollouts", type=int, default=24, help="Rollouts behind the KL.")
    options = parser.parse_args()
    runs = [pk.Run.open(path) for path in options.runs]
    divergence(runs[0], options.rollouts)
    for run in runs:
        results(run)


if __name__ == "__main__":
    main()
