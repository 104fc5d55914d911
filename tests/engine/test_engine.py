"""A full batch, the paged cache, int8, and what a step asks of a GPU."""

import weakref
from argparse import Namespace
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import probekit as pk
from probekit.engine import attention, hardware
from probekit.engine.backends import HooksBackend
from probekit.engine.loading import load_model
from probekit.engine.network import HiddenCopy, Network
from probekit.engine.programs import Request
from probekit.engine.quantization import Int8Linear, _InputQuantizer
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import Job, Scheduler, run_jobs
from probekit.engine.shared import SharedSession
from probekit.sampling.settings import ModelSettings
from tests import tiny


def writer(length, seed):
    """Sample ``length`` tokens, and return them with the last one's hidden states."""
    random, tokens = np.random.default_rng(seed), []
    while len(tokens) < length:
        tokens.append((yield Request(list(tokens), draw=random.random())).token)
    return tokens, (yield Request(tokens, keep=[length - 1])).hidden[0, 1:]


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_an_ended_rollout_gives_its_row_to_the_next_and_no_value_changes(kind, monkeypatch):
    model = tiny.random_model(kind, vocab_size=512)
    prompts = [list(range(50 + n, 70 + 3 * n)) for n in range(4)]
    lengths = [[140, 3, 70], [2, 2, 66], [130, 5, 1], [64, 65, 9]]
    jobs = [
        Job(prompt, (), [writer(length, length) for length in own], 8)
        for prompt, own in zip(prompts, lengths, strict=True)
    ]
    sizes, step = [], SharedSession.decode
    loaded = load_model(ModelSettings(), model)

    def counted(session, requests, prompt_of):
        sizes.append(len(requests))
        return step(session, requests, prompt_of)

    monkeypatch.setattr(SharedSession, "decode", counted)
    _, found = run_jobs(loaded, jobs, 4, sampler=Sampler(), queued_batches=8)
    assert sizes == sorted(sizes, reverse=True) and sizes[0] == 4
    assert len(sizes) < 140 + 130 + 65  # the steps of three batches that wait for their longest
    for prompt, (tokens, hidden) in zip(np.repeat(range(4), 3), found, strict=True):
        expected = tiny.plain_pass(model, prompts[prompt] + tokens)
        assert tiny.relative(hidden, expected[:, -1]) < 1e-4
        assert tiny.relative(hidden, expected[:, -2]) > 0.01


@pytest.mark.parametrize("part_cost", [0, 10**6])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2"])
def test_a_start_that_all_prompts_share_is_read_once_and_no_value_changes(
    kind, part_cost, monkeypatch
):
    monkeypatch.setattr(attention, "_PARTITION_COST", part_cost)
    model, start = tiny.random_model(kind, vocab_size=512), list(range(100, 240))
    prompts = [start + [60 + n] * (1 + 20 * n) for n in range(3)]
    loaded = load_model(ModelSettings(), model)

    def reader(own, shared):
        yield Request(own[:-1], prompt_length=shared)
        return (yield Request(own, keep=[len(own) - 1], prompt_length=shared)).hidden[0, 1:]

    # As a later turn may, the last two follow only a part of what is common.
    cases = [([7, 8], None), ([9] * 50, None), ([7, 8, 9], 70), ([5] * 40, 139)]
    jobs = [Job(prompt, (), [reader(*case) for case in cases], 8) for prompt in prompts]
    found = iter(run_jobs(loaded, jobs, 64, sampler=Sampler())[1])
    for prompt in prompts:
        for own, shared in cases:
            hidden, expected = next(found), tiny.plain_pass(model, prompt[:shared] + own)
            assert tiny.relative(hidden, expected[:, -1]) < 1e-4
            assert tiny.relative(hidden, expected[:, -2]) > 1e-3


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2"])
def test_many_short_prompts_share_a_pass_and_no_value_changes(kind):
    """They fill two passes, so one is cut in two, and some begin alike."""
    model, random = tiny.random_model(kind, vocab_size=512), np.random.default_rng(0)
    prompts = [random.integers(50, 53, random.integers(2, 64)).tolist() for _ in range(24)]
    jobs = [Job(prompt, [(len(prompt) - 1,) * 2]) for prompt in prompts]
    pooled, _ = run_jobs(load_model(ModelSettings(), model), jobs, 256, sampler=None)
    for prompt, hidden in zip(prompts, pooled, strict=True):
        expected = tiny.plain_pass(model, prompt)
        assert tiny.relative(hidden[0, 1:], expected[:, -1]) < 1e-4
        assert tiny.relative(hidden[0, 1:], expected[:, 0]) > 1e-3


def test_a_batch_s_cache_is_freed_before_the_next_is_read(monkeypatch):
    loaded = load_model(ModelSettings(), tiny.random_model(vocab_size=512))
    alive, counts, prefill = weakref.WeakSet(), [], SharedSession.prefill

    def counted(session, *arguments):
        alive.add(session)
        counts.append(len(alive))
        return prefill(session, *arguments)

    monkeypatch.setattr(SharedSession, "prefill", counted)
    run_jobs(loaded, [Job([9] * 20, (), [writer(3, n)], 8) for n in range(3)], 8, sampler=Sampler())
    assert counts == [1, 1, 1]


class Transfers(TorchDispatchMode):
    """Stands in for a GPU: it runs a model on the meta device, and counts what would cross."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.__name__
        tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(x)]
        on_device = any(x.is_meta for x in tensors)
        target = options.get("device")
        if name.startswith("_to_copy") and target and (target.type == "meta") != on_device:
            kind = "download" if on_device else "upload"
            self.counts[kind if options.get("non_blocking") else "blocking"] += 1
            if on_device:
                return torch.ones(tensors[0].shape, dtype=tensors[0].dtype)
        elif on_device and name.startswith(("_local_scalar_dense", "nonzero", "equal")):
            self.counts["blocking"] += 1
        elif on_device and any(x.is_cpu and x.ndim for x in tensors):
            self.counts["blocking"] += 1  # an index on the host is copied at each use
        self.counts["fused"] += "efficient_attention" in name
        return function(*arguments, **options)


def transfers_in_a_step(layers):
    model = tiny.random_model(num_hidden_layers=layers, head_dim=16, vocab_size=512).to("meta")
    network = Network(HooksBackend(model), "block", list(range(layers)))
    session, sampler = SharedSession(network, 8, logits=True), Sampler(0.7, top_p=0.9)

    def rollout(tokens):
        yield Request([5] * tokens, draw=0.5, keep=[0], score=[(0, 7)])

    with network.running(session.attention), Transfers() as mode:
        _, logits = session.prefill([[9] * 20, [8] * 30], [[], []], "last")
        mode.counts.clear()
        jobs = [Job([], (), [rollout(1), rollout(3)]), Job([], (), [rollout(1), rollout(70)])]
        Scheduler(session, jobs, sampler).run(logits, 4)
    return mode.counts


def test_a_step_never_blocks_on_the_device_and_its_copies_do_not_grow_with_depth():
    shallow, deep = transfers_in_a_step(2), transfers_in_a_step(6)
    assert deep["blocking"] == 0
    assert deep["download"] == 3  # hidden states, tokens and log-probabilities
    assert deep["upload"] == shallow["upload"]
    assert deep["fused"] == 3 * shallow["fused"] > 0
    with Transfers() as control:
        torch.empty(4, device="meta")[torch.tensor([1])].cpu()
    assert control.counts["blocking"] == 2


def test_int8_is_close_despite_outliers_and_no_token_depends_on_its_batch():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(192, 80), torch.randn(2, 5, 192)
    inputs[..., 7] *= 60
    inputs[0, 0] *= 1000
    quantized = Int8Linear(layer.weight, layer.bias, _InputQuantizer())
    with torch.no_grad():
        found, expected = quantized(inputs), layer(inputs)
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.min() > 1e-4 and errors.max() < 0.03
        assert torch.equal(quantized(inputs[1:, 2:]), found[1:, 2:])
        assert not torch.equal(quantized(inputs.add_(1)), found)


@pytest.mark.parametrize(("error", "path"), [(0.12, "shared"), (0.3, "plain")])
def test_int8_s_own_rounding_keeps_the_fast_path_and_a_fault_does_not(
    error, path, talker_folder, monkeypatch
):
    step = SharedSession.decode

    def inexact(session, requests, prompt_of):
        hidden, logits = step(session, requests, prompt_of)
        return HiddenCopy(torch.from_numpy(hidden.numpy()) * (1 + error)), logits

    monkeypatch.setattr(SharedSession, "decode", inexact)
    settings = ModelSettings(model=str(talker_folder), dtype="int8")
    assert load_model(settings).path.name == path


def test_int8_is_another_model_for_runs_and_for_probes(small, smol_tokenizer, tmp_path):
    settings = small | {"layouts": ["native"], "positions": [0, 2]}
    run = pk.capture(**settings | {"dtype": "int8"})
    assert 1e-4 < tiny.worst_error(run, tiny.talker(smol_tokenizer)) < 0.1
    with pytest.raises(pk.InputError, match="dtype was 'int8'"):
        pk.capture(**settings)
    run.fit_probe(position=2).save(tmp_path / "probe")
    with pytest.raises(pk.InputError, match="different model"):
        pk.capture(**settings, name="exact").load_probe(tmp_path / "probe")


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4000", "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/slurm/job\n0::/", {"memory/slurm/memory.limit_in_bytes": "4000"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "4000"}),
    ],
)
def test_memory_limits_are_found_under_both_cgroup_versions(tmp_path, groups, files):
    texts = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    assert hardware.memory_limits(tmp_path) == []
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert hardware.memory_limits(tmp_path) == [4000]


def test_latent_attention_s_cache_is_measured_at_its_real_widths():
    from transformers import AutoModelForCausalLM, DeepseekV3Config

    config = DeepseekV3Config(
        vocab_size=512,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=8,
        kv_lora_rank=8,
        qk_nope_head_dim=12,
        qk_rope_head_dim=4,
        v_head_dim=10,
    )
    model = load_model(ModelSettings(), AutoModelForCausalLM.from_config(config))
    assert model.token_bytes == 2 * 4 * (12 + 4 + 10) * 4


def test_the_gpu_check_runs_on_a_cpu(capsys):
    from experiments import gpu

    runner = gpu.loaded(gpu.random_model("small", "cpu", "float32"), rollouts=2, new_tokens=16)
    with torch.no_grad():
        assert gpu.agrees(runner.worker.model, "float32")
    assert "shared path" in capsys.readouterr().out
    options = Namespace(shards=2, rollouts=2, prompt_tokens=50)
    assert gpu.probekit_capture(runner, 4, options) == 8
