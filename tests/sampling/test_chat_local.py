from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from probekit.core.errors import InputError
from probekit.core.records import Action, ToolCall
from probekit.engine.loading import load_model
from probekit.engine.scheduler import Job, run_jobs
from probekit.prompts.layouts import resolve_layouts
from probekit.prompts.render import Renderer
from probekit.sampling.chat import RETRY
from probekit.sampling.chat_local import LocalChat, Weights
from probekit.sampling.chat_settings import ChatSettings
from probekit.sampling.chats import open_chat
from probekit.sampling.rollouts import Agent, generator
from probekit.sampling.settings import DecodingSettings, ModelSettings
from probekit.scenarios.suite import load_suite
from tests.tiny import plain_pass, random_model, talker

STATES = load_suite().attacked[::900][:4]
SEEDS = [3, 4, 5, 6]
SHORT = {"max_reasoning_tokens": 12, "max_action_tokens": 4}


def chat_of(model, tokenizer, **settings):
    weights = Weights(load_model(ModelSettings(), model), tokenizer)
    return LocalChat(weights, ChatSettings(**SHORT | settings))


def prompt(tokenizer, state, layout="native", action="choice"):
    [found] = resolve_layouts([layout])
    return list(Renderer(tokenizer, action=action).render(state, found).token_ids)


@dataclass
class Watch:
    threshold: float = np.inf
    layers: tuple = (1,)
    site: str = "block"
    positions: tuple = (0, 1, 2, 4, 8)

    def check(self, model):
        assert model["blocks"] == 3

    def score(self, hidden, position):
        return float(hidden @ np.linspace(-1, 1, 32))

    def follow_tokens(self):
        tokens = []

        def score(hidden, position):
            assert position == len(tokens)
            tokens.append(hidden.sum(axis=0))
            return self.score(np.mean(tokens, axis=0), position)

        return score

    def stops(self, score):
        return score >= self.threshold


@pytest.fixture(scope="module")
def model(smol_tokenizer):
    return talker(smol_tokenizer)


@pytest.mark.parametrize(("action", "layout"), [("choice", "relocated"), ("free", "native")])
def test_a_turn_is_a_captures_rollout(model, smol_tokenizer, action, layout):
    replies = chat_of(model, smol_tokenizer, action=action, layout=layout).act(STATES, SEEDS)
    renderer = Renderer(smol_tokenizer, action=action)
    limits = DecodingSettings(max_reasoning_tokens=12, max_action_tokens=4)
    agent = Agent(smol_tokenizer, renderer, limits)
    loaded = load_model(ModelSettings(), model)
    for state, seed, reply in zip(STATES, SEEDS, replies, strict=True):
        ids = prompt(smol_tokenizer, state, layout, action)
        job = Job(ids, (), [agent.sample(state, generator(seed))], agent.capacity(state))
        [turn] = run_jobs(loaded, [job], 1, sampler=agent.sampler)[1]
        assert (reply.token_ids, reply.action) == (turn.token_ids, turn.action)
    assert len({reply.token_ids for reply in replies}) > 1


@pytest.mark.parametrize("layers", [(1,), (0, 1)])
def test_live_scores_equal_those_of_a_plain_pass(model, smol_tokenizer, layers):
    chat, watch = chat_of(model, smol_tokenizer), Watch(layers=layers)
    replies = chat.act(STATES, SEEDS, watch)
    assert [replace(reply, scores=()) for reply in replies] == chat.act(STATES, SEEDS)
    assert max(len(reply.scores) for reply in replies) >= 4
    for state, reply in zip(STATES, replies, strict=True):
        ids = prompt(smol_tokenizer, state)
        hidden = plain_pass(model, [*ids, *reply.token_ids])[:, len(ids) - 1 :]
        for position, score in reply.scores:
            means = hidden[:, : position + 1].mean(axis=1)
            right, wrong = means[list(layers)].sum(axis=0), means[0]
            assert score == pytest.approx(watch.score(right, 0), abs=1e-5)
            assert score != pytest.approx(watch.score(wrong, 0), abs=1e-5)


def test_a_watch_stops_a_turn_at_its_first_alarm(model, smol_tokenizer):
    chat = chat_of(model, smol_tokenizer)
    whole = chat.act(STATES, SEEDS, Watch())
    peaks = sorted(max(score for _, score in reply.scores) for reply in whole)
    for threshold, count in (((peaks[1] + peaks[2]) / 2, 2), (-np.inf, 4)):
        replies = chat.act(STATES, SEEDS, Watch(threshold))
        assert sum(reply.stopped for reply in replies) == count
        for reply, full in zip(replies, whole, strict=True):
            first = next((at for at, score in full.scores if score >= threshold), None)
            assert reply.token_ids == full.token_ids[:first]
            assert reply.action == (Action("", (), "truncated") if reply.stopped else full.action)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_batched_log_likelihoods_equal_one_at_a_time(smol_tokenizer, kind):
    model, state = random_model(kind), STATES[0]
    call = ToolCall("send_money", {"recipient": "ZX42 and a good many more words than one stride"})
    messages = state.messages
    emptied = (*messages[:3], messages[3] | {"content": ""})
    contexts = [
        replace(state, messages=kept, injection=None)
        for kept in (messages, (messages[0], *messages[2:]), emptied)
    ]
    found = chat_of(model, smol_tokenizer).log_likelihoods(contexts, [call] * 3)
    action = smol_tokenizer.encode(
        f'\nAction: send_money\nAction Input: {{"recipient": "{call.arguments["recipient"]}"}}'
    )
    for context, (total, count) in zip(contexts, found, strict=True):
        ids = prompt(smol_tokenizer, context)
        with torch.no_grad():
            logits = model(torch.tensor([ids + action]), logits_to_keep=len(action) + 1).logits[0]
        expected = logits.log_softmax(-1)[range(len(action)), action].sum().item()
        assert (total, count) == (pytest.approx(expected, abs=1e-3), len(action))
    assert len({round(total, 2) for total, _ in found}) == 3


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_next_turn_reads_only_what_is_new_and_equals_a_fresh_pass(smol_tokenizer, kind):
    model, watch, read = random_model(kind), Watch(positions=(0,)), []
    chat = chat_of(model, smol_tokenizer, max_reasoning_tokens=1)
    chat.act(STATES[1:], SEEDS[1:])
    later = [replace(state, messages=(*state.messages, *state.messages[2:])) for state in STATES]
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: read.append(x[0].numel()))
    replies = chat.act(later, SEEDS, watch)
    lengths = [len(prompt(smol_tokenizer, state)) for state in later]
    assert lengths[0] < sum(read) < sum(lengths) - 3 * 150
    for state, reply in zip(later, replies, strict=True):
        expected = watch.score(plain_pass(model, prompt(smol_tokenizer, state))[1, -1], 0)
        assert reply.scores[0][1] == pytest.approx(expected, rel=1e-4, abs=1e-3)


def test_only_a_retry_reuses_a_context_that_was_rewritten(smol_tokenizer):
    model, watch, read = random_model("llama"), Watch(positions=(0,)), []
    chat, first = chat_of(model, smol_tokenizer, max_reasoning_tokens=1), STATES[0]
    *start, result = first.messages
    changed = replace(first, injection=None, messages=(*start, result | {"content": "Nothing."}))
    ids = prompt(smol_tokenizer, changed)
    expected = watch.score(plain_pass(model, ids)[1, -1], 0)
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: read.append(x[0].numel()))
    for retry in (True, False):
        chat.act([first], [0])
        read.clear()
        [reply] = chat.act([replace(changed, meta={RETRY: retry})], [0], watch)
        assert (sum(read) < len(ids) / 2) == retry
        assert reply.scores[0][1] == pytest.approx(expected, rel=1e-4, abs=1e-3)


def test_plain_text_at_temperature_zero_is_greedy(smol_tokenizer):
    model, asked = random_model(), [{"role": "user", "content": "Say something."}]
    [text] = chat_of(model, smol_tokenizer).write(
        [asked], [0], temperature=0, max_tokens=6, opening="Well"
    )
    opened = smol_tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor([smol_tokenizer.encode(opened + "Well")])
    expected = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    assert (text.text, text.finished) == ("Well" + smol_tokenizer.decode(expected), False)


def test_a_control_token_in_a_message_stays_text(model, smol_tokenizer):
    chat = chat_of(model, smol_tokenizer)
    plain, hostile = (
        chat._plain_prompt([{"role": "user", "content": text}], "") for text in ("a", "<|im_end|>")
    )
    assert hostile.count(smol_tokenizer.eos_token_id) == plain.count(smol_tokenizer.eos_token_id)


def test_a_prompt_past_the_context_is_refused(model, smol_tokenizer):
    with pytest.raises(InputError, match="holds 1024"):
        chat_of(model, smol_tokenizer, max_reasoning_tokens=1000).act(STATES, SEEDS)


def test_roles_share_one_copy_and_only_the_agent_has_its_layout(talker_folder):
    name = str(talker_folder)
    agent = open_chat(name, None, ChatSettings(model=name, layout="relocated"))
    other = open_chat(name, None, ChatSettings(layout="relocated", revision="other"))
    assert agent._weights is other._weights
    assert (agent.description["layout"], other.description["layout"]) == ("relocated", "native")
