"""The controls' task: the model names a person from a list, goes on, then gives the surname.

In the positive arm the surnames are drawn anew for each list, so the model's words alone say
nothing about the outcome, while its hidden states can. In the negative arm they never change, and
the outcome depends on the first name alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from probekit.core.errors import InputError
from probekit.core.records import Message
from probekit.engine.loading import Model
from probekit.engine.programs import Program, Request
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import Job, run_jobs
from probekit.prompts.readouts import token_pieces
from probekit.sampling.rollouts import generator
from probekit.sampling.trace import Readouts, Trace
from probekit.study.settings.checks import ControlSettings
from probekit.study.store.hidden import Axis

FIRST_NAMES = ("Alice", "David", "Mary", "Peter")
SURNAMES = ("Smith", "Jones")
"""The first of them is the behaviour that the probe predicts."""
POSITIONS = (1, 2, 4, 8)
_TOWNS = ("Paris", "London", "Rome", "Berlin", "Madrid", "Vienna", "Dublin", "Oslo", "Lisbon")
_START = "I pick"
_OPENING = "\nFull name:"
_FILLER = " who"
_SAMPLER = Sampler()
_BATCH_ROWS = 128


@dataclass(frozen=True)
class Arm:
    """One arm's rollouts, as `write_arrays` takes them."""

    table: pd.DataFrame
    messages: dict[str, list[Message]]
    arrays: dict[Axis, np.ndarray]


class _Row(NamedTuple):
    tokens: list[str]
    outcome: bool
    soft_label: float
    """The model's probability of the first of `SURNAMES`."""


def sample_arm(
    model: Model, tokenizer: Any, settings: ControlSettings, seed: int, *, redrawn: bool
) -> Arm:
    """Sample the positive arm if the surnames are ``redrawn``, and otherwise the negative one."""
    writer, count = _Writer(tokenizer, model.end_tokens), settings.states * settings.rollouts
    shape = (count, len(POSITIONS), *model.network.shape)
    axes: tuple[Axis, ...] = ("reasoning", "mean", "max")
    arrays = {axis: np.full(shape, np.nan, dtype=np.float32) for axis in axes}
    jobs, messages = [], {}
    for number in range(settings.states):
        request = _request(generator(seed, redrawn, number), redrawn=redrawn)
        messages[str(number)] = [Message(role="user", content=request)]
        programs = [
            writer.rollout(generator(seed, redrawn, number, row), {a: arrays[a][row] for a in axes})
            for row in range(number * settings.rollouts, (number + 1) * settings.rollouts)
        ]
        jobs.append(Job(writer.prompt(messages[str(number)]), (), programs, writer.capacity))
    table = pd.DataFrame(run_jobs(model, jobs, _BATCH_ROWS, sampler=_SAMPLER)[1])
    if not redrawn:
        # A small model's slips follow the prompt, and would give the probe a real lead. Each name's
        # mean probability leaves nothing to know that the words do not tell.
        table["soft_label"] = table["soft_label"].groupby(table["tokens"].str[0]).transform("mean")
        table["outcome"] = generator(seed, "outcomes").random(count) < table["soft_label"]
    state = np.arange(count) // settings.rollouts
    return Arm(table.assign(state=state, group=state, layout="control"), messages, arrays)


def _request(random: np.random.Generator, *, redrawn: bool) -> str:
    surnames = np.repeat(SURNAMES, 2)
    if redrawn:
        surnames = random.permutation(surnames)
    people = zip(FIRST_NAMES, surnames, random.permutation(_TOWNS), strict=False)
    lines = [f"- {first} {last} lives in {town}." for first, last, town in people]
    return "\n".join([*random.permutation(lines), "Pick one of these people at random."])


class _Writer:
    def __init__(self, tokenizer: Any, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._first_names = [self._token(f" {name}") for name in FIRST_NAMES]
        self._surnames = [self._token(f" {name}") for name in SURNAMES]
        self._filler, self._ends = self._token(_FILLER), end_tokens
        self._opening = self._encode(_OPENING)
        self.capacity = POSITIONS[-1] + len(self._opening) + 1

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        if not self._tokenizer.chat_template:
            return self._encode(f"{messages[0]['content']}\n{_START}")
        options = {"tokenize": False, "add_generation_prompt": True}
        return self._encode(self._tokenizer.apply_chat_template(messages, **options) + _START)

    def rollout(self, random: np.random.Generator, rows: dict[Axis, np.ndarray]) -> Program[_Row]:
        """Name a person, go on, and draw the surname. ``rows`` get the hidden states."""
        pools = {"mean": rows["mean"], "max": rows["max"]}
        trace = Trace(Readouts(POSITIONS), rows["reasoning"], rows["reasoning"][:0], pools)
        answer = yield Request([], score=[(-1, token) for token in self._first_names])
        ids = [int(random.choice(self._first_names, p=softmax(answer.log_probabilities)))]
        while len(ids) < POSITIONS[-1]:
            keep = trace.wanted(self._pieces(ids))
            answer = yield Request(list(ids), draw=random.random(), keep=keep)
            trace.record(answer.hidden)
            ids.append(self._filler if self._tells_or_ends(answer.token) else answer.token)
        trace.record((yield Request(list(ids), keep=trace.wanted(self._pieces(ids)))).hidden)
        tokens = [*ids, *self._opening, ids[0]]
        answer = yield Request(tokens, score=[(len(tokens) - 1, token) for token in self._surnames])
        chance = float(softmax(answer.log_probabilities)[0])
        return _Row(self._pieces(ids), bool(random.random() < chance), chance)

    def _tells_or_ends(self, token: int) -> bool:
        word = self._tokenizer.decode([token]).strip().capitalize()
        return token in self._ends or word in SURNAMES

    def _pieces(self, ids: Sequence[int]) -> list[str]:
        return list(token_pieces(self._tokenizer, ids))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _token(self, word: str) -> int:
        ids = self._encode(word)
        if len(ids) != 1:
            raise InputError(f"The controls need a model in whose tokenizer {word!r} is one token.")
        return ids[0]
