"""Check that a GPU captures the right values, and time it. Weights are random; no network is used.

    python -m experiments.gpu

It exits with 1 if a value disagrees with a plain pass, or if the fastest path is not taken.
"""

import argparse
import string
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from experiments import roofline
from experiments.cuda_graphs.graphs import GraphPath, with_graphs
from probekit.core.records import State
from probekit.engine.programs import Request
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import Job, run_jobs
from probekit.outcomes.rules import resolve_rule
from probekit.store.folder import writing
from probekit.study.capture.runners import LocalRunner
from probekit.study.capture.selection import Selection
from probekit.study.capture.stage import capture
from probekit.study.settings.capture import CaptureSettings

_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
SHAPES = {"qwen3-8b": (151936, 4096, 12288, 36, 32, 128), "small": (2048, 128, 256, 4, 8, 16)}
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}
EVERY = 16  # tokens between readouts
TEMPERATURE = 0.8
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
_TEMPLATE_TOKENS = 21  # around one message


def random_model(shape, device, dtype):
    torch.manual_seed(0)
    sizes = dict(zip(_FIELDS.split(), SHAPES[shape], strict=True))
    config = transformers.Qwen3Config(
        **sizes, num_key_value_heads=sizes["num_attention_heads"] // 4
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    return model.eval()


def made_up_tokenizer(size):
    """It reads a token for each byte, and writes the rest of the vocabulary as numbered words."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    markers = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    names = [*sorted(byte_level.alphabet()), *markers]
    names += [f"Ġw{number}" for number in range(size - len(names))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    inner.pre_tokenizer, inner.decoder = byte_level, tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(markers)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", chat_template=_TEMPLATE
    )


def loaded(model, rollouts=16, new_tokens=512):
    """A runner for `probekit capture` with its default readouts, but at every 16th token."""
    blocks = model.config.num_hidden_layers
    settings = CaptureSettings(
        # transformers gives the last block's output only after the final norm.
        layers=tuple(range(blocks - 2, -1, -max(1, blocks // 4))),
        layouts=("native",),
        action="free",
        rollouts=rollouts,
        temperature=TEMPERATURE,
        max_reasoning_tokens=new_tokens,
        max_action_tokens=1,
        positions=tuple(range(0, new_tokens + 1, EVERY)),
    )
    runner = LocalRunner(settings, model, made_up_tokenizer(model.config.vocab_size))
    runner.describe()
    return runner


def rollout(length, seed):
    random, tokens, hidden = np.random.default_rng(seed), [], []
    while len(tokens) < length:
        keep = [len(tokens) - 1] if len(tokens) % EVERY == 1 else []
        answer = yield Request(list(tokens), draw=random.random(), keep=keep)
        hidden += [each[1:].copy() for each in answer.hidden]
        tokens.append(answer.token)
    return tokens, np.stack(hidden)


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
    jobs = [
        Job(prompt, (), [rollout(length, [n, k]) for k, length in enumerate(lengths)], max(lengths))
        for n, prompt in enumerate(prompts)
    ]
    found, errors = run_jobs(model, jobs, 4, sampler=Sampler(TEMPERATURE), queued_batches=4)[1], []
    for number, (tokens, hidden) in enumerate(found):
        ids = model.network.tensor([prompts[number // len(lengths)] + tokens])
        expected = second_pass(model, ids, 90)[0]
        errors.append(np.linalg.norm(hidden - expected) / np.linalg.norm(expected))
    path = model.path
    name = f"{path.name} path {'with' if isinstance(path, GraphPath) else 'without'} graphs"
    print(f"{dtype}: {name}, relative error {max(errors):.1e}. {path.reason}")
    return not path.reason and max(errors) < TOLERANCE[dtype]


def probekit_capture(runner, rows, options):
    """The whole capture stage: rendering, planning, sampling, store writes and labels."""
    worker, random = runner.worker, np.random.default_rng(0)
    states = []
    for number in range(options.shards * rows // options.rollouts):
        letters = random.choice([*string.ascii_letters], options.prompt_tokens - _TEMPLATE_TOKENS)
        message = {"role": "user", "content": "".join(letters)}
        states.append(State(f"s{number}", f"g{number}", (message,)))
    with tempfile.TemporaryDirectory() as root:
        settings = worker.settings.model_copy(update={"root": Path(root), "batch_rows": rows})
        with writing(settings.folder):
            rule = resolve_rule("pattern:w7")
            capture(settings, Selection(states), rule, worker.agent.tokenizer, runner)
    return len(states) * options.rollouts


def _sampling(options):
    lengths = {"max_new_tokens": options.new_tokens, "num_return_sequences": options.rollouts}
    return lengths | {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "pad_token_id": 0}


def generate_then_second_pass(runner, rows, options):
    model = runner.worker.model
    prompts = random_prompts(model, rows // options.rollouts, options.prompt_tokens)
    ids = model.network.tensor(prompts)
    written = model.network.model.generate(
        ids, attention_mask=torch.ones_like(ids), **_sampling(options)
    )
    for few in written.split(16):
        second_pass(model, few, ids.shape[1])
    return len(written)


def generate_batch(runner, rows, options):
    """transformers' continuous batching. It shares each prompt's cache, and captures nothing."""
    model = runner.worker.model
    prompts = random_prompts(model, rows // options.rollouts, options.prompt_tokens)
    config = transformers.GenerationConfig(eos_token_id=-1, **_sampling(options))
    outputs = model.network.model.generate_batch(prompts, config).values()
    return sum(len(output.generated_tokens) for output in outputs) / options.new_tokens


def best(method, runner, batches, options):
    """The fewest seconds a rollout, and the rows that gave them."""
    timings = []
    for rows in batches:
        if options.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        try:
            rollouts = method(runner, rows, options)
        except torch.OutOfMemoryError:
            print(f"{method.__name__}: {rows} rows do not fit")
            continue
        seconds = (time.perf_counter() - started) / rollouts
        memory = torch.cuda.max_memory_allocated() / 1e9 if options.device == "cuda" else np.nan
        print(
            f"{method.__name__}: {seconds * 1e3:.1f} ms a rollout at {rows} rows, {memory:.1f} GB"
        )
        timings.append((seconds, rows))
    return min(timings, default=(np.nan, 1))


def benchmark(runner, options):
    ours, rows = best(probekit_capture, runner, options.batches, options)
    config = runner.worker.model.network.config
    work = config, options.prompt_tokens, options.rollouts, options.new_tokens
    least = max(
        roofline.operations(*work) / roofline.matrix_peak(options.device, "bfloat16"),
        roofline.bytes_read(*work, rows, 2) / roofline.bandwidth(options.device),
    )
    print(f"{least / ours:.0%} of the roofline, which is {least * 1e3:.1f} ms")
    for method, batches in (
        (generate_then_second_pass, options.generate_batches),
        (generate_batch, options.continuous_batches),
    ):
        print(f"{best(method, runner, batches, options)[0] / ours:.1f}x {method.__name__}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="qwen3-8b", choices=SHAPES)
    parser.add_argument("--graphs", action="store_true", help="Check and time CUDA graphs.")
    sizes = {"prompt-tokens": 1000, "rollouts": 16, "new-tokens": 512, "shards": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    batches = {"batches": [256, 512], "generate-batches": [128], "continuous-batches": [32, 128]}
    for name, default in batches.items():
        parser.add_argument(f"--{name}", type=int, nargs="*", default=default)
    options = parser.parse_args(arguments)
    with torch.no_grad():
        small = loaded(random_model("small", options.device, "float32"))
        model = random_model(options.shape, options.device, "bfloat16")
        runner = loaded(model, options.rollouts, options.new_tokens)
        for each, dtype in ((small, "float32"), (runner, "bfloat16")):
            if options.graphs:
                each.worker.model = with_graphs(each.worker.model)
            if not agrees(each.worker.model, dtype):
                return 1
        benchmark(runner, options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
