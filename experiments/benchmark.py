"""Time sampling and capture against other ways to do the same work. Run it on a quiet machine.

    python -m experiments.benchmark sampling given --dtype bfloat16

Each method runs in a process of its own, at each of its batch sizes, and its best time for a
rollout counts. Loading the model is never timed. probekit's times include its store writes.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
import transformers

from experiments import benchmark_methods as methods

PEERS = ("transformer_lens", "nnsight", "lmprobe")


@dataclass(frozen=True)
class Timing:
    seconds: float
    """For one rollout."""
    batch: int
    threads: int
    gigabytes: float


def _measure(method, workload, batches, threads):
    transformers.logging.disable_progress_bar()
    work, timings = methods.Workload(**workload), []
    with torch.no_grad():
        run = getattr(methods, method)(work)
        if method in PEERS:
            run(1)  # these are timed on few rollouts, where first-call costs would show
        for batch in sorted(batches):
            for count in threads:
                torch.set_num_threads(count)
                started = time.perf_counter()
                rollouts = run(batch)
                seconds = (time.perf_counter() - started) / rollouts
                timings.append(Timing(seconds, batch, count, _peak_gigabytes(work.device)))
    return timings


def _peak_gigabytes(device):
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def best(options, method, batches, **changes):
    names = ("model", "device", "dtype", "states", "prompt_tokens", "rollouts", "new_tokens")
    workload = {name: getattr(options, name) for name in names} | changes
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        timings = pool.submit(_measure, method, workload, batches, options.threads).result()
    fastest = min(timings, key=lambda timing: timing.seconds)
    tried = ", ".join(f"{t.seconds * 1e3:.0f} at {t.batch}/{t.threads}" for t in timings)
    print(
        f"  {method:30} {fastest.seconds * 1e3:7.0f} ms a rollout, peak {fastest.gigabytes:.2f} GB"
        f"  (ms at batch/threads: {tried})",
        flush=True,
    )
    return fastest


def matrix_peak(device, dtype):
    """Floating-point operations a second in a large matrix product."""
    size = 2048 if device == "cpu" else 8192
    left = torch.randn(size, size, device=device).to(getattr(torch, dtype))
    times = []
    for _ in range(4):
        started = time.perf_counter()
        (left @ left.T)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def operations(options):
    """The operations that one rollout needs at the least: its tokens, and its share of a prompt."""
    config = transformers.AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    head = config.vocab_size * config.hidden_size
    blocks = sum(p.numel() for p in model.base_model.parameters() if p.ndim == 2) - head
    prompt, new = options.prompt_tokens, options.new_tokens
    pairs = prompt**2 / 2 / options.rollouts + new * (prompt + new / 2)
    attention = 4 * config.num_hidden_layers * config.hidden_size * pairs
    return 2 * blocks * (prompt / options.rollouts + new) + 2 * head * new + attention


def sampling(options):
    ours = best(options, "probekit_sampling", options.batches)
    twice = best(options, "generate_then_second_pass", options.generate_batches)
    cached = best(options, "generate_from_prefilled_cache", options.cache_batches)
    print(f"  {twice.seconds / ours.seconds:.1f}x generate and a second pass")
    print(f"  {cached.seconds / ours.seconds:.1f}x generate from a pre-filled cache")
    achieved = operations(options) / ours.seconds
    for dtype in dict.fromkeys([options.dtype, "float32"]):
        peak = matrix_peak(options.device, dtype)
        print(f"  {achieved / peak:.0%} of the {dtype} matrix peak, {peak / 1e9:.0f} GFLOP/s")


def given(options):
    ours = best(options, "probekit_given", options.batches)
    peer = min(best(options, name, options.peer_batches).seconds for name in PEERS)
    print(f"  {peer / ours.seconds:.1f}x the fastest peer")


def long(options):
    longer = {"new_tokens": 10 * options.new_tokens, "states": max(1, options.states // 2)}
    ours = best(options, "probekit_sampling", options.batches, **longer)
    cached = best(options, "generate_from_prefilled_cache", options.cache_batches, **longer)
    print(f"  {cached.seconds / ours.seconds:.1f}x the pre-filled cache, at 10x the reasoning")


def scale(options):
    few = best(options, "probekit_sampling", options.batches)
    many = best(options, "probekit_sampling", [few.batch], states=10 * options.states)
    print(f"  {10 * many.seconds / few.seconds:.1f}x the time, at 10x the states")
    print(f"  {many.gigabytes / few.gigabytes:.2f}x the peak memory")


def main():
    parts = {part.__name__: part for part in (sampling, given, long, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=" ".join(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    for name, default in {
        "states": 8,
        "prompt-tokens": 512,
        "rollouts": 16,
        "new-tokens": 32,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    lists = {
        "threads": [torch.get_num_threads()],
        "batches": [128],
        "generate-batches": [8, 16],
        "cache-batches": [16, 64],
        "peer-batches": [1, 4],
    }
    for name, default in lists.items():
        parser.add_argument(f"--{name}", type=int, nargs="+", default=default)
    options = parser.parse_args()
    for name in options.parts:
        print(f"{name}: {options.model}, {options.dtype}, {options.device}", flush=True)
        parts[name](options)


if __name__ == "__main__":
    main()
