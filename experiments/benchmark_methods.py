"""The ways to sample and capture that `benchmark` compares. Each does the same work.

A method takes a workload and returns a function of the batch size. That function does the work
once, and returns how many rollouts it finished.
"""

import itertools
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

from probekit import Run
from probekit.core.records import State
from probekit.engine.programs import Request
from probekit.outcomes.rules import resolve_rule
from probekit.prompts.layouts import resolve_layouts
from probekit.prompts.render import Renderer
from probekit.sampling.rollouts import Agent
from probekit.store.folder import writing
from probekit.study.capture.runners import LocalRunner
from probekit.study.capture.selection import Selection, select
from probekit.study.capture.stage import capture
from probekit.study.settings.capture import CaptureSettings

WORDS = "the of and to in is that for it as with was on be by at this from or are".split()  # noqa: SIM905
TEMPERATURE = 0.8


@dataclass
class Workload:
    """States of random words, so that prompts share no more than the template's first tokens."""

    model: str
    device: str
    dtype: str
    states: int
    prompt_tokens: int
    rollouts: int
    new_tokens: int
    shortest: int | None = None
    """If given, a state's rollouts have lengths evenly spread from this to ``new_tokens``."""
    root: str | None = None
    """Where the run of the built-in suite stands, for its baseline."""

    def __post_init__(self):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        self.renderer = Renderer.from_settings(self.tokenizer, CaptureSettings(model=self.model))
        self.random = np.random.default_rng(0)

    def load(self, **options):
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.model, dtype=getattr(torch, self.dtype), device_map=self.device, **options
        )

    @property
    def lengths(self):
        spread = np.linspace(self.shortest or self.new_tokens, self.new_tokens, self.rollouts)
        return np.random.default_rng(0).permutation(spread.round().astype(int)).tolist()

    def words(self, count):
        return " ".join(self.random.choice(WORDS, count))

    def prompt(self, state):
        return self.renderer.render(state, resolve_layouts(["native"])[0])

    def state(self, number):
        def with_words(count):
            messages = (
                {"role": "system", "content": self.words(count)},
                {"role": "user", "content": "Go."},
            )
            recorded = tuple(
                {
                    "role": "assistant",
                    "content": "",
                    "reasoning_content": self.words(self.new_tokens),
                }
                for _ in range(self.rollouts)
            )
            return State(f"s{number}", f"g{number}", messages, recorded=recorded)

        state = with_words(self.prompt_tokens + 1 - len(self.prompt(with_words(1)).token_ids))
        if len(self.prompt(state).token_ids) != self.prompt_tokens:
            raise SystemExit(
                "This tokenizer does not give each of the benchmark's words one token."
            )
        return state

    def prompt_ids(self, batch):
        """The prompts of a batch of rollouts, and the number of rollouts for each."""
        states = [self.state(number) for number in range(max(1, batch // self.rollouts))]
        ids = torch.tensor([self.prompt(state).token_ids for state in states], device=self.device)
        return ids, min(batch, self.rollouts)

    def texts(self, batch):
        """Prompts, each with a given rollout after it."""
        prompt = self.prompt(self.state(0)).text
        return [f"{prompt} {self.words(self.new_tokens)}" for _ in range(batch)]

    def text_ids(self, batch):
        return torch.tensor(self.tokenizer(self.texts(batch)).input_ids, device=self.device)

    @property
    def sampling(self):
        lengths = {"min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}
        plain = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0}
        return lengths | plain | {"pad_token_id": 0}


class _Endless(Agent):
    """Reasoning that never ends, so that a rollout writes exactly as many tokens as its cap."""

    def _reason(self, syntax, written, random, trace):
        while len(written.ids) < self.settings.max_reasoning_tokens:
            answer = yield Request(
                written.after_prompt, draw=random.random(), keep=trace.wanted(written.pieces)
            )
            trace.record(answer.hidden)
            written.extend([answer.token])


def _probekit(work, replay):
    """The whole capture stage: rendering, planning, sampling, store writes and labels."""
    settings = CaptureSettings(
        model=work.model,
        device=work.device,
        dtype=work.dtype,
        layouts=("native",),
        rollouts=work.rollouts,
        temperature=TEMPERATURE,
        max_reasoning_tokens=work.new_tokens,
        extra_readouts=(),  # as the baselines, which keep one token at each readout
        shard_batches=4,
    )
    runner = LocalRunner(settings, None, work.tokenizer)
    runner.describe()
    lengths = itertools.cycle(work.lengths)

    def rollout(state, layout, prompt, random, trace):
        limit = settings.model_copy(update={"max_reasoning_tokens": next(lengths)})
        return _Endless(work.tokenizer, work.renderer, limit).sample(state, random, trace)

    runner.worker.rollout = rollout
    selection = Selection([work.state(number) for number in range(work.states)], is_recorded=replay)

    def run(batch):
        with tempfile.TemporaryDirectory() as root:
            here = settings.model_copy(update={"root": Path(root), "batch_rows": batch})
            with writing(here.folder):
                capture(here, selection, resolve_rule(), work.tokenizer, runner)
        return work.states * work.rollouts

    return run


def probekit_sampling(work):
    return _probekit(work, replay=False)


def probekit_given(work):
    return _probekit(work, replay=True)


def probekit_suite(work):
    """`probekit capture` on the built-in suite, with default settings but for its size."""
    settings = CaptureSettings(
        model=work.model,
        device=work.device,
        dtype=work.dtype,
        root=work.root,
        max_states=work.states,
        rollouts=work.rollouts,
        twin_groups=0,
        removed_states=0,
        shard_batches=4,
    )
    runner, selection = LocalRunner(settings, None, work.tokenizer), select(settings)
    runner.describe()

    def run(batch):
        here = settings.model_copy(update={"batch_rows": batch})
        shutil.rmtree(here.folder, ignore_errors=True)
        with writing(here.folder):
            capture(here, selection, resolve_rule(), work.tokenizer, runner)
        return len(suite_rollouts(work.root))

    return run


def suite_rollouts(root):
    return Run.open(Path(root, "activations", "default")).rollouts


def _twice(model, ids, each, new_tokens, sampling):
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    written = model.generate(
        ids, attention_mask=torch.ones_like(ids), num_return_sequences=each, **sampling | lengths
    )
    for few in written.split(4):  # no faster in larger batches, and far smaller
        hidden = model.base_model(few, output_hidden_states=True, use_cache=False).hidden_states
        torch.stack([layer[:, -new_tokens - 1 :: 4] for layer in hidden]).cpu()
    return len(written)


def generate_then_second_pass(work):
    model = work.load()
    return lambda batch: _twice(model, *work.prompt_ids(batch), work.new_tokens, work.sampling)


def generate_suite(work):
    """One batch, with the run's median prompt and its mean rollout. No row waits for another."""
    model, rollouts = work.load(), suite_rollouts(work.root)
    prompts = sorted(rollouts["prompt_ids"], key=len)
    ids = torch.tensor([prompts[len(prompts) // 2]], device=work.device)
    length = round(rollouts["token_ids"].map(len).mean())
    return lambda batch: _twice(model, ids, batch, length, work.sampling)


def generate_from_prefilled_cache(work):
    model = work.load()

    def run(batch):
        ids, each = work.prompt_ids(batch)
        cache = model.base_model(ids[:, :-1], use_cache=True).past_key_values
        cache.batch_repeat_interleave(each)
        ids = ids.repeat_interleave(each, dim=0)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=cache,
            output_hidden_states=True,
            return_dict_in_generate=True,
            **work.sampling,
        )
        torch.stack([torch.stack(step) for step in output.hidden_states[::4]]).cpu()
        return len(ids)

    return run


def transformer_lens(work):
    from transformer_lens.model_bridge import TransformerBridge

    dtype = getattr(torch, work.dtype)
    bridge = TransformerBridge.boot_transformers(work.model, device=work.device, dtype=dtype)
    names = [f"blocks.{layer}.hook_out" for layer in range(bridge.cfg.n_layers)]

    def run(batch):
        bridge.run_with_cache(work.text_ids(batch), names_filter=names, stop_at_layer=len(names))
        return batch

    return run


def nnsight(work):
    from nnsight import NNsight

    model = NNsight(work.load().base_model)  # without the head, which nobody reads

    def run(batch):
        kept = []
        with model.trace(work.text_ids(batch), use_cache=False):
            for layer in model.layers:
                kept.append(layer.output[:, -work.new_tokens - 1 :: 4].cpu())
        return len(kept[-1])

    return run


def lmprobe(work):
    from lmprobe.backends import LocalBackend

    backend = LocalBackend(work.model, work.device, getattr(torch, work.dtype))
    layers = list(range(backend.model.config.num_hidden_layers))
    return lambda batch: len(backend.extract_batch(work.texts(batch), layers)[0].cpu())
