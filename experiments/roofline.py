"""The limits of a machine, and the least work that sampling needs on it."""

import time
from functools import partial

import torch
import transformers

from probekit.engine.hardware import has_fast_bfloat16


def seconds(work, device):
    started = time.perf_counter()
    work()
    if device.startswith("cuda"):
        torch.cuda.synchronize()
    return time.perf_counter() - started


def matrix_peak(device, dtype):
    """The most operations a second of any matrix product that the engine could use.

    One size, one library or a few repeats give too low a figure, which sampling can then pass.
    bfloat16 may be widened on a CPU, so float32 counts for it too.
    """
    rates = []
    for kind in {dtype, "float32"} if device == "cpu" else {dtype}:
        for size in (384, 768, 1536) if device == "cpu" else (2048, 4096, 8192):
            inputs, weight = torch.randn(2, size, size, device=device).to(getattr(torch, kind))
            products = [partial(torch.nn.functional.linear, inputs, weight)]
            native = kind == "float32" or has_fast_bfloat16("cpu")
            if device == "cpu" and native and torch.backends.mkldnn.is_available():
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, size)
                options = None, "none", [], ""
                products.append(
                    partial(torch.ops.mkldnn._linear_pointwise, inputs, packed, *options)
                )
            for product in products:
                times = [seconds(product, device)]
                while sum(times) < 0.5:
                    times.append(seconds(product, device))
                rates.append(2 * size**3 / min(times))
    return max(rates)


def bandwidth(device):
    """Bytes a second that the device reads."""
    values = torch.ones(2**27, device=device)
    return values.nbytes / min(seconds(values.sum, device) for _ in range(10))


def weights(config):
    """The entries of the blocks' matrices, and of the head."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    head = config.vocab_size * config.hidden_size
    return sum(p.numel() for p in model.base_model.parameters() if p.ndim == 2) - head, head


def operations(config, prompt, rollouts, new):
    """The operations that one rollout needs at the least: its tokens, and its share of a prompt."""
    blocks, head = weights(config)
    pairs = prompt**2 / 2 / rollouts + new * (prompt + new / 2)
    attention = 4 * config.num_hidden_layers * config.hidden_size * pairs
    return 2 * blocks * (prompt / rollouts + new) + 2 * head * new + attention


def bytes_read(config, prompt, rollouts, new, batch, itemsize):
    """One rollout's share of what the steps must read: weights, prompts, and its own cache."""
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    step = sum(weights(config)) / batch + token * (prompt / rollouts + new / 2)
    return itemsize * new * step
