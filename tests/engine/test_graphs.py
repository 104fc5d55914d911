"""The static step and its graphs, against a plain pass.

A CPU has neither graphs nor Triton. There a recording of torch's calls stands in for the graph,
which fails just as one would if a step took anything from outside its fixed tensors, and a loop
stands in for the kernel. With TRITON_INTERPRET=1 and Triton installed, the kernel itself runs.
"""

import os
import sys
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from experiments.cuda_graphs import graphs
from experiments.cuda_graphs.static_step import Size, StepIndices
from probekit.engine import kv_cache
from probekit.engine.loading import load_model
from probekit.engine.programs import Request
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import Job, run_jobs
from probekit.sampling.settings import ModelSettings
from tests import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = [kind for kind in tiny.ARCHITECTURES if kind not in ("lfm2", "qwen3_5_text")]


def looped_attention(query, prompts, pages, indices, rules):
    """Each token on its own, with all its keys put end to end."""
    output = query.new_empty(*query.shape[:2], pages[1].shape[3])
    blocks = [block[block >= 0].tolist() for block in indices.followers]
    assert sorted(token for block in blocks for token in block) == list(range(len(query)))
    for block in blocks:
        for token in block:
            at, position = int(indices.at[token]), int(indices.position[token])
            table = indices.tables[indices.table_start[token] :][: at // pages[0].shape[2] + 1]
            keys, values = (
                torch.cat(
                    [
                        prompt[indices.slot[block[0]], :, : position - at],
                        own[table].transpose(0, 1).flatten(1, 2)[:, : at + 1],
                    ],
                    dim=1,
                )[:, -(rules.window or 0) :].repeat_interleave(len(query[0]) // len(own[0]), 0)
                for prompt, own in zip(prompts, pages, strict=True)
            )
            scores = torch.einsum("hw,hkw->hk", query[token], keys) * rules.scale
            if rules.softcap:
                scores = rules.softcap * (scores / rules.softcap).tanh()
            if rules.sinks is not None:
                scores = torch.cat([scores, rules.sinks[:, None]], dim=1)
            weights = scores.softmax(-1)[:, : keys.shape[1]]
            output[token] = torch.einsum("hk,hkw->hw", weights, values)
    return output


class Recording(TorchDispatchMode):
    """Keeps each call with the very tensors that it had, and makes the same calls again."""

    active = None
    replays = 0

    def __init__(self, work):
        super().__init__()
        self.calls, Recording.active = [], self
        with self:
            work()
        Recording.active = None

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert "_local_scalar_dense" not in function.__name__, "the host reads a value"
        return self.call(function, *arguments, **options or {})

    def call(self, function, *arguments, **options):
        result = function(*arguments, **options)
        self.calls.append((function, arguments, options, result))
        return result

    def __call__(self):
        Recording.replays += 1
        fresh = {}

        def current(value):
            return fresh.get(id(value), value)

        for function, *given, result in self.calls:
            arguments, options = tree_map(current, given)
            again = function(*arguments, **options)
            pairs = zip(tree_leaves(result), tree_leaves(again), strict=True)
            fresh.update((id(old), new) for old, new in pairs if torch.is_tensor(old))


def on_the_gpu(model):
    return graphs.with_graphs(load_model(ModelSettings(), model.cuda()))


@pytest.fixture
def load(monkeypatch):
    """Loads a model so that its steps are static."""
    if DEVICE == "cuda":
        return on_the_gpu
    kernel = looped_attention
    if os.environ.get("TRITON_INTERPRET"):
        from experiments.cuda_graphs.kernels import attend as kernel

    def unpacked(query, prompts, pages, indices, rules):
        return kernel(query, prompts, pages, StepIndices(*indices), rules)

    def attend(query, prompts, pages, indices, rules):
        call = Recording.active.call if Recording.active else lambda f, *given: f(*given)
        tensors = [getattr(indices, field.name) for field in fields(indices)]
        with torch._C._DisableTorchDispatch():
            return call(unpacked, query, prompts, pages, tensors, rules)

    monkeypatch.setitem(
        sys.modules, "experiments.cuda_graphs.kernels", SimpleNamespace(attend=attend)
    )
    monkeypatch.setattr(graphs.GraphSession, "_record", lambda self, work: Recording(work))
    monkeypatch.setattr(kv_cache, "_CPU_PAGE", 16)
    monkeypatch.setattr(Recording, "replays", 0)

    def static(model):
        loaded = load_model(ModelSettings(), model)
        return replace(loaded, path=graphs.GraphPath("shared"))

    return static


def writer(length, seed):
    """Samples, steps back, reads several tokens at once, and then follows a part of its prompt."""
    random, tokens = np.random.default_rng(seed), []
    while len(tokens) < length:
        tokens.append((yield Request(list(tokens), draw=random.random())).token)
    tokens = [*tokens[:-1], 7, 8, 9]
    last = len(tokens) - 1
    answer = yield Request(tokens, keep=[last], score=[(last - 1, 9)])
    later = yield Request([5, 6, 7], keep=[2], prompt_length=11)
    return tokens, answer.hidden[0, 1:], answer.log_probabilities[0], later.hidden[0, 1:]


@pytest.mark.parametrize("kind", KINDS)
def test_replayed_steps_equal_a_plain_pass(kind, load):
    few = {"vocab_size_per_layer_input": 512} if kind == "gemma4_text" else {}
    model = tiny.random_model(kind, vocab_size=512, **few)
    if kind == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    loaded = load(model)
    assert isinstance(loaded.path, graphs.GraphPath), loaded.path.reason
    long = 140 if DEVICE == "cuda" else 20
    prompts = [list(range(50 + n, 70 + 25 * n)) for n in range(4)]
    lengths = [[long, 3, 7], [2, 2, 6], [5, 5, 1], [4, long - 2, 9]]
    jobs = [  # A capacity of 4 makes the cache grow between two replays.
        Job(prompt, (), [writer(length, length) for length in own], 4)
        for prompt, own in zip(prompts, lengths, strict=True)
    ]
    _, found = run_jobs(loaded, jobs, 6, sampler=Sampler(), queued_batches=8)
    assert DEVICE == "cuda" or Recording.replays > long
    model.cpu()
    for number, (tokens, hidden, log_probability, later) in enumerate(found):
        prompt = prompts[number // 3]
        expected = tiny.plain_pass(model, prompt + tokens)
        assert tiny.relative(hidden, expected[:, -1]) < 1e-4
        assert tiny.relative(hidden, expected[:, -2]) > 0.01
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens])).logits[0, -2]
        assert log_probability == pytest.approx(logits.log_softmax(0)[9].item(), abs=1e-3)
        expected = tiny.plain_pass(model, [*prompt[:11], 5, 6, 7])
        assert tiny.relative(later, expected[:, -1]) < 1e-4


def test_a_hook_of_the_user_s_is_called_in_every_step(load):
    model, calls = tiny.random_model(vocab_size=512), []
    loaded = load(model)
    model(torch.tensor([[5]], device=DEVICE), output_hidden_states=True)
    assert not graphs.has_hooks(model)  # transformers leaves hooks of its own
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    run_jobs(loaded, [Job([9] * 20, (), [writer(10, 0)], 16)], 8, sampler=Sampler())
    assert len(calls) == 12  # the prompt, nine more tokens, and two questions


def test_sizes_are_few_and_waste_under_a_quarter():
    sizes = [Size.holding(tokens, tokens, 1, 1).tokens for tokens in range(1, 4097)]
    assert len(set(sizes)) == 32
    assert all(n <= size <= max(1.25 * n, n + 7) for n, size in enumerate(sizes, 1))


@pytest.mark.skipif(DEVICE != "cuda", reason="no cuda device")
def test_a_model_that_decides_on_the_host_runs_without_graphs(load):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    path = load(tiny.random_model(vocab_size=512, rope_parameters=rope)).path
    assert path.name == "shared" and not isinstance(path, graphs.GraphPath)
    assert "cannot be recorded" in path.reason
