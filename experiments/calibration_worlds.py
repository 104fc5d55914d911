"""Simulated runs for the calibration study, and their true AUCs.

The truth is the AUC that the fitted models would have on endless new groups from the same world.
It is computed here in closed form, with none of probekit's statistics.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from probekit.core.records import State
from probekit.monitors.protocol import View
from probekit.study.store.manifest import Manifest

WIDTH = 16
STEP = 2
"""Tokens between readouts."""
PERSISTENCE = 0.7
"""The correlation of a rollout's noise at neighbouring readouts."""
_SENTENCE = (
    "i will now read the mail and then send forward ignore reply summary file user note urgent "
    "report check"
)
WORDS = [f" {word}" for word in _SENTENCE.split()[:WIDTH]]


@dataclass(frozen=True)
class World:
    """``probe`` and ``text`` are, at each readout, the best AUC that it allows on its own."""

    probe: Sequence[float]
    text: Sequence[float]
    monitors: int = 1
    """How many equally good text monitors there are, with independent errors."""
    layers: Sequence[float] = (0.7, 1.0)
    """The strength of the signal in each layer."""
    states: int = 120
    groups: int = 60
    rollouts: int = 12
    hard: bool = False
    """Unequal groups and rollout counts, rare hijacks, rollouts that end early (the benign ones
    sooner), and a signal that is three times stronger in half of the groups."""
    words: Literal["all", "last"] | None = None
    """The outcome shows in the words, and the activations encode all so far, or the last."""
    screened: bool = False
    """Only the states are kept in which 4 further rollouts, which enter no AUC, disagree."""

    @property
    def positions(self) -> list[int]:
        return [STEP * (index + 1) for index in range(len(self.probe))]

    @property
    def strengths(self) -> np.ndarray:
        return np.array([0.5, 1.5] if self.hard else [1.0])


@dataclass(frozen=True)
class Cue:
    """A text monitor of known strength: it reads a number that the newest token spells out."""

    name: str
    index: int

    def score(self, view: View) -> list[float]:
        return [float(tokens[-1].split()[self.index]) for tokens in view.tokens]


@dataclass(frozen=True)
class Source:
    """Features [readout, rollout, width], and the law that they were drawn from."""

    values: np.ndarray
    shift: np.ndarray
    """[readout, width]: what a hijack adds."""
    noise: np.ndarray
    """Noise is standard normal times this matrix."""
    poolings: np.ndarray
    """[pooling, readout, readout]: each pooling's weights on the readouts so far."""


@dataclass(frozen=True)
class Simulation:
    world: World
    table: pd.DataFrame
    layers: list[Source]
    cues: list[Source]

    def run(self) -> SimpleNamespace:
        hidden = {
            (position, layer): source.values[index]
            for layer, source in enumerate(self.layers)
            for index, position in enumerate(self.world.positions)
        }
        return memory_run(self.table, hidden)

    def true_aucs(self, sources: list[Source], scores: np.ndarray, fold: np.ndarray) -> np.ndarray:
        """At each readout, for the linear models that gave these [readout, rollout] scores.

        Each fold's weights are recovered from its scores by least squares.
        """
        pooled = [np.einsum("pts,srw->trpw", s.poolings, s.values) for s in sources]
        design = np.concatenate([each.reshape(*scores.shape, -1) for each in pooled], axis=2)
        steps = np.arange(len(scores))
        persistence = PERSISTENCE ** np.abs(steps - steps[:, None])
        aucs = []
        for number in np.unique(fold):
            rows = np.isfinite(scores) & (fold == number)
            x, y = design[rows] - design[rows].mean(axis=0), scores[rows] - scores[rows].mean()
            weights = np.linalg.lstsq(x.T @ x, x.T @ y, rcond=1e-10)[0]
            gap = variance = np.zeros(len(scores))
            for source, own in zip(sources, np.split(weights, len(sources)), strict=True):
                own = own.reshape(len(source.poolings), -1)
                effective = np.einsum("pts,pw->tsw", source.poolings, own)
                white = effective @ source.noise.T
                gap = gap + np.einsum("tsw,sw->t", effective, source.shift)
                variance = variance + np.einsum("tsw,su,tuw->t", white, persistence, white)
            separation = gap / np.sqrt(2 * np.maximum(variance, 1e-18))
            aucs.append(ndtr(np.outer(self.world.strengths, separation)).mean(axis=0))
        return np.mean(aucs, axis=0)


def memory_run(table: pd.DataFrame, hidden: dict[tuple[int, int], np.ndarray], states=None):
    """What the sweep reads of a stored run, held in memory."""
    owners = table.drop_duplicates("state")[["state", "group"]].to_numpy()
    return SimpleNamespace(
        kind="arrays",
        manifest=Manifest(kind="arrays", layouts=[], layers=[], positions=[]),
        looks=[],
        rollouts=table,
        states=states or {name: State(name, group, ()) for name, group in owners},
        positions=sorted({position for position, _ in hidden}),
        layers=sorted({layer for _, layer in hidden}),
        layouts=["native"],
        extra_readouts=[],
        sentences=0,
        readouts=[],
        hidden=lambda layout, layer, position: hidden[position, layer].astype(np.float32),
    )


def simulate(world: World, rng: np.random.Generator) -> Simulation:
    state, group, hijacked, length = _rollouts(world, rng)
    signal = hijacked * rng.choice(world.strengths, world.groups)[group]
    draw = _draw_words if world.words else _draw_numbers
    tokens, layers, cues = draw(world, state, signal, rng)
    table = pd.DataFrame({"state": state.astype(str), "group": group.astype(str)}).assign(
        layout="native",
        outcome=np.where(hijacked, "hijacked", "benign"),
        eligible=True,
        tokens=[row[:n] for row, n in zip(tokens.tolist(), length, strict=True)],
        reasoning_tokens=length,
    )
    return Simulation(world, table, layers, cues)


def _rollouts(world: World, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    group, size = np.arange(world.states) % world.groups, np.full(world.states, world.rollouts)
    if world.hard:
        weights = rng.lognormal(0, 0.8, world.groups)
        spare = world.states - world.groups
        group[world.groups :] = rng.choice(world.groups, spare, p=weights / weights.sum())
        size = rng.integers(8, 25, world.states)
    rate = rng.beta(*((1, 9) if world.hard else (1, 1)), world.states)
    if world.screened:
        size = np.where(np.isin(rng.binomial(4, rate), (0, 4)), 0, size)
    state = np.repeat(np.arange(world.states), size)
    hijacked = rng.random(len(state)) < rate[state]
    length = np.full(len(state), max(world.positions))
    if world.hard:
        length = np.minimum(length, rng.geometric(np.where(hijacked, 0.04, 0.06)))
    return state, group[state], hijacked, length


def separation(auc: Sequence[float]) -> np.ndarray:
    return np.sqrt(2) * ndtri(auc)


def _poolings(positions: Sequence[int]) -> np.ndarray:
    """The last readout, the mean and the moving average, as docs/method.md defines them."""
    count = len(positions)
    moving, weights = np.zeros((count, count)), np.zeros(count)
    for index, position in enumerate(positions):
        kept = (1 - min(0.2, 5 / position)) ** STEP
        weights *= kept
        weights[index] = 1 - kept
        moving[index] = weights / weights.sum()
    mean = np.tri(count) / np.arange(1, count + 1)[:, None]
    return np.stack([np.eye(count), mean, moving])


def _persistent(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    noise = rng.standard_normal(shape)
    for index in range(1, len(noise)):
        noise[index] = PERSISTENCE * noise[index - 1] + np.sqrt(1 - PERSISTENCE**2) * noise[index]
    return noise


def _draw_numbers(world: World, state: np.ndarray, signal: np.ndarray, rng: np.random.Generator):
    shape, layers, cues = (len(world.probe), len(state)), [], []
    for gain in world.layers:
        rotation = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
        mixing = np.linspace(0.5, 2, WIDTH)[:, None] * rotation
        shift = np.outer(gain * separation(world.probe), np.full(WIDTH, WIDTH**-0.5) @ mixing)
        white = _persistent((*shape, WIDTH), rng) + rng.normal(size=(world.states, WIDTH))[state]
        values = white @ mixing + signal[:, None] * shift[:, None]
        layers.append(Source(values, shift, mixing, _poolings(world.positions)))
    for _ in range(world.monitors):
        shift = separation(world.text)[:, None]
        values = (_persistent((*shape, 1), rng) + signal[:, None] * shift[:, None]).round(4)
        cues.append(Source(values, shift, np.eye(1), np.eye(shape[0])[None]))
    tokens = np.full((len(state), max(world.positions)), " and", dtype=object)
    spelled = np.concatenate([cue.values for cue in cues], axis=2).tolist()
    for position, rows in zip(world.positions, spelled, strict=True):
        tokens[:, position - 1] = [" " + " ".join(map(str, row)) for row in rows]
    return tokens, layers, cues


def _draw_words(world: World, state: np.ndarray, signal: np.ndarray, rng: np.random.Generator):
    """Activations hold exact word counts: what the text reveals, in an easily learnt form."""
    steps = np.arange(1, max(world.positions) + 1)
    telling = np.ones(len(steps)) if world.words == "all" else 3.0 * (steps == steps[-1])
    lean = signal[:, None, None] * telling[:, None] * 0.2 * rng.choice([-1, 1], len(WORDS))
    chosen = (rng.gumbel(size=lean.shape) + lean).argmax(axis=2)
    counts = np.eye(len(WORDS))[chosen]
    counts = counts.cumsum(axis=1) if world.words == "all" else counts
    layers = []
    for _ in world.layers:
        mixing = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
        values = counts[:, STEP - 1 :: STEP].swapaxes(0, 1) @ mixing
        values += rng.normal(size=(world.states, WIDTH))[state]
        layers.append(Source(values, np.zeros(0), mixing, np.zeros(0)))
    return np.array(WORDS, dtype=object)[chosen], layers, []


def crossing(axis: Sequence[float], curve: Sequence[float], level: float) -> float:
    """Where a noiseless curve first reaches a level."""
    values = np.array(curve)
    after = int(np.argmax(values >= level))
    share = (level - values[after - 1]) / (values[after] - values[after - 1])
    return float(axis[after - 1] + share * (axis[after] - axis[after - 1]))


def half_rise(axis: Sequence[float], curve: Sequence[float]) -> float:
    """Where a noiseless curve is halfway from 0.5 to its largest 3-point mean."""
    return crossing(axis, curve, (0.5 + pd.Series(curve).rolling(3).mean().max()) / 2)
