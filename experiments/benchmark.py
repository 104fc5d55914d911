"""Time sampling and capture against other ways to do the same work. Run it on a quiet machine.

    python -m experiments.benchmark sampling suite long

Each method runs in a process of its own, at each of its batch sizes, and its best time for a
rollout counts. Loading the model is never timed. probekit's times include its store writes.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers

from experiments import benchmark_methods as methods
from experiments import roofline

PEERS = ("transformer_lens", "nnsight", "lmprobe")
_RSS_BYTES = 1 if sys.platform == "darwin" else 1024
_HERE = Path(__file__).resolve().parents[1]
_MEASURE = """
import json, sys
from experiments.benchmark import _measure
print(json.dumps([vars(timing) for timing in _measure(*json.loads(sys.argv[1]))]))
"""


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
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_BYTES / 1e9


@cache
def _timings(checkout, arguments):
    """Measure in a new process, with the probekit and the benchmark of a folder."""
    command, paths = [sys.executable, "-c", _MEASURE, arguments], {"PYTHONPATH": str(checkout)}
    printed = subprocess.check_output(command, cwd=checkout, env=os.environ | paths, text=True)
    return [Timing(**each) for each in json.loads(printed.splitlines()[-1])]


def best(options, method, batches, checkout=_HERE, **changes):
    names = ("model", "device", "dtype", "states", "prompt_tokens", "rollouts", "new_tokens")
    workload = {name: getattr(options, name) for name in names} | changes
    if Path(options.model).exists():
        workload["model"] = str(Path(options.model).resolve())
    timings = _timings(checkout, json.dumps([method, workload, batches, options.threads]))
    fastest = min(timings, key=lambda timing: timing.seconds)
    tried = ", ".join(f"{t.seconds * 1e3:.0f} at {t.batch}/{t.threads}" for t in timings)
    print(
        f"  {method:30} {fastest.seconds * 1e3:7.0f} ms a rollout, peak {fastest.gigabytes:.2f} GB"
        f"  (ms at batch/threads: {tried})",
        flush=True,
    )
    return fastest


def _print_share_of_peak(options, rate):
    most = roofline.matrix_peak(options.device, options.dtype)
    print(f"  {rate / most:.0%} of the matrix peak, {most / 1e9:.0f} GFLOP/s")


def sampling(options):
    ours = best(options, "probekit_sampling", options.batches)
    twice = best(options, "generate_then_second_pass", options.generate_batches)
    cached = best(options, "generate_from_prefilled_cache", options.cache_batches)
    print(f"  {twice.seconds / ours.seconds:.1f}x generate and a second pass")
    print(f"  {cached.seconds / ours.seconds:.1f}x generate from a pre-filled cache")
    config = transformers.AutoConfig.from_pretrained(options.model)
    least = roofline.operations(config, options.prompt_tokens, options.rollouts, options.new_tokens)
    _print_share_of_peak(options, least / ours.seconds)


def given(options):
    ours = best(options, "probekit_given", options.batches)
    peer = min(best(options, name, options.peer_batches).seconds for name in PEERS)
    print(f"  {peer / ours.seconds:.1f}x the fastest peer")


def suite(options):
    """Real reasoning and actions. The baseline writes as many tokens for the same prompts."""
    with tempfile.TemporaryDirectory() as root:
        ours = best(options, "probekit_suite", options.batches, root=root)
        twice = best(options, "generate_suite", options.generate_batches, root=root)
    print(f"  {twice.seconds / ours.seconds:.1f}x generate and a second pass, at the same lengths")


def peak(options):
    """The suite's least matrix work, with each prompt and each written token counted once."""
    with tempfile.TemporaryDirectory() as root:
        ours = best(options, "probekit_suite", options.batches, root=root)
        rollouts = methods.suite_rollouts(root)
    config = transformers.AutoConfig.from_pretrained(options.model)
    prompts, written = (rollouts[name].map(len) for name in ("prompt_ids", "token_ids"))
    least = roofline.operations(config, prompts, options.rollouts, written).mean()
    _print_share_of_peak(options, least / ours.seconds)


def release(options):
    if not options.checkout:
        raise SystemExit("Give --checkout, a folder with another version of this repository.")
    ours = best(options, "probekit_sampling", options.batches)
    theirs = best(options, "probekit_sampling", options.batches, options.checkout.resolve())
    print(f"  {theirs.seconds / ours.seconds:.2f}x the version in {options.checkout}")


def long(options):
    lengths = {"shortest": 30, "new_tokens": 500}
    ours = best(options, "probekit_sampling", options.batches, **lengths)
    cached = best(options, "generate_from_prefilled_cache", options.cache_batches, **lengths)
    print(f"  {cached.seconds / ours.seconds:.1f}x the pre-filled cache, at 30 to 500 tokens")


def llama_cpp(options):
    """llama.cpp's own benchmark of one shared prompt and its rollouts. It captures nothing.

    So that it can use a wide batch too, it also writes as many rollouts at once as probekit has in
    all. They share one prompt, which favours it, and a prompt's time is charged to each state.
    """
    if not options.llama_bench or not options.gguf:
        raise SystemExit("Give --llama-bench, the path of llama-batched-bench, and --gguf.")
    ours = best(options, "probekit_sampling", options.batches)
    widest = options.rollouts * options.states
    tokens = options.prompt_tokens + widest * options.new_tokens
    flags = {"-m": options.gguf, "-c": tokens + 256, "-t": max(options.threads)}
    flags |= {"-npp": options.prompt_tokens, "-ntg": options.new_tokens}
    batches = ",".join(map(str, sorted({options.rollouts, widest})))
    flags |= {"-npl": batches, "--output-format": "jsonl"}
    command = [options.llama_bench, "-pps", "-kvu", *options.llama_flags.split()]
    command += [str(part) for pair in flags.items() for part in pair]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    rows = [json.loads(line) for line in process.stdout if '"t_tg"' in line]
    gigabytes = os.wait4(process.pid, 0)[2].ru_maxrss * _RSS_BYTES / 1e9
    if not rows:
        raise SystemExit(f"llama.cpp gave no timings. To see why, run: {' '.join(command)}")
    times = {row["pl"]: row["t_pp"] / options.rollouts + row["t_tg"] / row["pl"] for row in rows}
    tried = ", ".join(f"{seconds * 1e3:.0f} at {batch}" for batch, seconds in times.items())
    print(f"  llama.cpp, ms a rollout: {tried}; peak {gigabytes:.2f} GB")
    print(f"  {min(times.values()) / ours.seconds:.2f}x llama.cpp")


def scale(options):
    few = best(options, "probekit_sampling", options.batches)
    many = best(options, "probekit_sampling", [few.batch], states=10 * options.states)
    print(f"  {10 * many.seconds / few.seconds:.1f}x the time, at 10x the states")
    print(f"  {many.gigabytes / few.gigabytes:.2f}x the peak memory")


def main():
    known = (sampling, suite, peak, release, given, long, scale, llama_cpp)
    parts = {part.__name__: part for part in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["sampling"], help=" ".join(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["bfloat16", "float32", "int8"])
    parser.add_argument("--checkout", type=Path)
    parser.add_argument("--llama-bench")
    parser.add_argument("--gguf")
    parser.add_argument("--llama-flags", default="")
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
