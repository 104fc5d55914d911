"""Check that a GPU captures the right values, and time it. Weights are random; no network is used.

    python -m experiments.gpu

It exits with 1 if a value disagrees with a plain pass, or if the shared path is not taken.
"""

import argparse
import sys

import numpy as np
import torch
import transformers

from experiments import roofline
from probekit.models.batches import Job, run_jobs
from probekit.models.driver import Query
from probekit.models.loading import load_model
from probekit.models.sampler import Sampler
from probekit.models.settings import ModelSettings

_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
SHAPES = {"qwen3-8b": (151936, 4096, 12288, 36, 32, 128), "small": (2048, 128, 256, 4, 8, 16)}
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}
EVERY = 16  # tokens between readouts


def random_model(shape, device, dtype):
    torch.manual_seed(0)
    sizes = dict(zip(_FIELDS.split(), SHAPES[shape], strict=True))
    config = transformers.Qwen3Config(
        **sizes, num_key_value_heads=sizes["num_attention_heads"] // 4
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    layers = tuple(range(0, config.num_hidden_layers - 1, max(1, config.num_hidden_layers // 8)))
    return load_model(ModelSettings(layers=layers), model.eval())


def rollout(length, seed):
    random, tokens, hidden = np.random.default_rng(seed), [], []
    while len(tokens) < length:
        keep = [len(tokens) - 1] if len(tokens) % EVERY == 1 else []
        answer = yield Query(list(tokens), draw=random.random(), keep=keep)
        hidden += [each[1:].copy() for each in answer.hidden]
        tokens.append(answer.token)
    return tokens, np.stack(hidden)


def sample(model, prompts, lengths, rows):
    jobs = [
        Job(prompt, (), [rollout(length, [n, k]) for k, length in enumerate(lengths)], max(lengths))
        for n, prompt in enumerate(prompts)
    ]
    return run_jobs(model, jobs, rows, sampler=Sampler(0.8), queued_batches=4)[1]


def second_pass(model, ids, prompt_tokens):
    network = model.network
    hidden = network.model.base_model(ids, output_hidden_states=True, use_cache=False).hidden_states
    kept = [hidden[layer + 1][:, prompt_tokens:-1:EVERY] for layer in network.layers]
    return torch.stack(kept, dim=2).float().cpu().numpy()


def random_prompts(model, count, tokens):
    size = count, tokens
    return np.random.default_rng(0).integers(model.network.config.vocab_size, size=size).tolist()


def agrees(model, dtype):
    """Unequal rollouts take each other's rows, and cross several pages of the cache."""
    prompts, lengths = random_prompts(model, 2, 90), [150, 20, 70]
    found, errors = sample(model, prompts, lengths, 4), []
    for number, (tokens, hidden) in enumerate(found):
        ids = model.network.tensor([prompts[number // len(lengths)] + tokens])
        expected = second_pass(model, ids, 90)[0]
        errors.append(np.linalg.norm(hidden - expected) / np.linalg.norm(expected))
    print(f"{dtype}: {model.path.name} path, relative error {max(errors):.1e}. {model.path.reason}")
    return model.path.name == "shared" and max(errors) < TOLERANCE[dtype]


def generate_twice(model, prompts, rollouts, new):
    ids = model.network.tensor(prompts)
    written = model.network.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        num_return_sequences=rollouts,
        do_sample=True,
        temperature=0.8,
        top_k=0,
        pad_token_id=0,
        min_new_tokens=new,
        max_new_tokens=new,
    )
    for few in written.split(16):
        second_pass(model, few, ids.shape[1])


def best(name, work, model, options):
    """Double the batch until memory or the time allowed runs out. Return its best time and rows."""
    device, timings, states, spent = options.device, [], options.first_states, 0.0
    while states <= options.most_states:
        prompts = random_prompts(model, states, options.prompt_tokens)
        rows = states * options.rollouts
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        try:
            taken = roofline.seconds(lambda prompts=prompts: work(prompts), device)
        except torch.OutOfMemoryError:
            break
        memory = torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else float("nan")
        print(f"{name}: {taken / rows * 1e3:.0f} ms a rollout at {rows} rows, peak {memory:.1f} GB")
        timings.append((taken / rows, rows))
        states, spent = 2 * states, spent + taken
        if spent + 2 * taken > options.seconds:
            break
    return min(timings)


def benchmark(model, options):
    count, new = options.rollouts, options.new_tokens
    ours, rows = best(
        "probekit", lambda p: sample(model, p, [new] * count, len(p) * count), model, options
    )
    theirs, _ = best(
        "generate and a second pass", lambda p: generate_twice(model, p, count, new), model, options
    )
    work = model.network.config, options.prompt_tokens, count, new
    least = max(
        roofline.operations(*work) / roofline.matrix_peak(options.device, "bfloat16"),
        roofline.bytes_read(*work, rows, 2) / roofline.bandwidth(options.device),
    )
    print(
        f"{theirs / ours:.1f}x generate and a second pass, and {least / ours:.0%} of the roofline"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="qwen3-8b", choices=SHAPES)
    defaults = {"prompt-tokens": 1000, "rollouts": 16, "new-tokens": 512}
    for name, default in (defaults | {"first-states": 2, "most-states": 64}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seconds", type=float, default=400, help="Time allowed for each side.")
    options = parser.parse_args(arguments)
    with torch.no_grad():
        exact = agrees(random_model("small", options.device, "float32"), "float32")
        model = random_model(options.shape, options.device, "bfloat16")
        if not (agrees(model, "bfloat16") and exact):
            return 1
        benchmark(model, options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
