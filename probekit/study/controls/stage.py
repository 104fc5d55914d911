"""Run the positive and the negative control, and set each verdict beside the right one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.engine.architecture import text_config
from probekit.engine.hub import load_tokenizer
from probekit.engine.loading import Model, load_model
from probekit.sampling.settings import ModelSettings
from probekit.store.folder import MANIFEST, writing
from probekit.study.analysis.stage import analyze_run
from probekit.study.capture.labelling import rename
from probekit.study.controls.surnames import POSITIONS, SURNAMES, Arm, sample_arm
from probekit.study.report.results import Results
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.settings.checks import ControlSettings
from probekit.study.store.arrays import write_arrays
from probekit.study.store.reader import StoredRun

_LAYERS = 3
_APART = ("keyword", "echo", "tfidf")
"""The monitors that do not join the prompt with the reasoning."""
_READINGS = {
    "positive": {"positive": slice(None), "late": slice(-1, None)},
    "negative": {"negative": slice(None)},
}
"""For each arm, the folders that it is stored in, and which of its positions each one gets."""


@dataclass(frozen=True)
class Check:
    """An analysis of one stored arm, and the verdicts that would be right."""

    name: str
    folder: str
    monitors: tuple[str, ...]
    right: tuple[str, ...]
    """Empty where the right verdict is not known, and only the lead is of interest."""


# A folder keeps the results of its last check.
CHECKS = (
    Check("positive, facing joint", "positive", (*_APART, "joint"), ()),
    Check("positive", "positive", _APART, ("window",)),
    Check("positive, token 8 only", "late", _APART, ("window", "inconclusive")),
    Check("negative", "negative", _APART, ("no_window",)),
)


@dataclass(frozen=True)
class Checked:
    check: Check
    seed: int
    verdict: str
    lead: float
    """The probe's largest lead at any position."""
    folder: Path

    @property
    def passed(self) -> bool:
        return not self.check.right or self.verdict in self.check.right


def run_controls(settings: ControlSettings) -> Iterator[Checked]:
    """Run each check with each seed. An arm that is already stored is not sampled again."""
    load = cache(partial(_load, settings))
    for seed in dict.fromkeys(settings.seeds):
        _store_arms(settings, seed, load)
        for check in CHECKS:
            path = _folder(settings, check.folder, seed)
            chosen = AnalysisSettings(monitors=check.monitors, analysis_seed=seed)
            with writing(path):
                rename(StoredRun.open(path), SURNAMES[0])
                summary = analyze_run(StoredRun.open(path), chosen, (), None)
            leads = Results(path / "results").rows("differences", monitor="lead")["value"]
            verdict = str(summary["layouts"]["control"]["verdict"])
            yield Checked(check, seed, verdict, leads.max(), path)


def _folder(settings: ControlSettings, arm: str, seed: int) -> Path:
    return settings.root / "activations" / f"control-{arm}-{seed}"


def _load(settings: ControlSettings) -> tuple[Model, Any]:
    named = ModelSettings(model=settings.model, device=settings.device)
    model = load_model(named)
    blocks = text_config(model.network.model).num_hidden_layers
    layers = sorted({max(blocks * step // _LAYERS - 1, 0) for step in range(1, _LAYERS + 1)})
    watched = named.model_copy(update={"layers": tuple(layers)})
    return load_model(watched, model.network.model), load_tokenizer(named)


def _store_arms(
    settings: ControlSettings, seed: int, load: Callable[[], tuple[Model, Any]]
) -> None:
    for name, readings in _READINGS.items():
        folders = {_folder(settings, key, seed): slots for key, slots in readings.items()}
        if all(_is_stored(path, settings) for path in folders):
            continue
        model, tokenizer = load()
        say(f"Sampling the {name} arm with seed {seed}.")
        arm = sample_arm(model, tokenizer, settings, seed, redrawn=name == "positive")
        for path, slots in folders.items():
            _write(path, arm, slots, model, settings.model)


def _is_stored(path: Path, settings: ControlSettings) -> bool:
    if not (path / MANIFEST).exists() or not (path / "labels").exists():
        return False
    run = StoredRun.open(path)
    stored = (run.manifest.model.name, len(run.states), len(run.rollouts))
    if stored != (settings.model, settings.states, settings.states * settings.rollouts):
        raise InputError(f"{path} holds a control of another model or size. Give another --root.")
    return True


def _write(path: Path, arm: Arm, slots: slice, model: Model, name: str) -> None:
    # The first layer slot is the token embedding.
    blocks = {axis: values[:, slots, 1:] for axis, values in arm.arrays.items()}
    write_arrays(
        path,
        hidden=blocks.pop("reasoning"),
        rollouts=arm.table,
        positions=np.array(POSITIONS)[slots].tolist(),
        layers=model.network.layers,
        embedding=arm.arrays["reasoning"][:, slots, 0],
        model=name,
        messages=arm.messages,
        extras=blocks,
    )
