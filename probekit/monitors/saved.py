"""A fitted probe that can be kept, applied to new activations, and read."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from pydantic import BaseModel

from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.core.terminal import printable
from probekit.monitors.directions import check_count, cosines, open_model, token_table
from probekit.monitors.following import BEST, Follower, Reads, project, stored_array
from probekit.monitors.probe_file import read_probe, write_probe
from probekit.stats.auc import finite
from probekit.stats.tensors import untensored
from probekit.store.commits import digest


class Alarm(TypedDict):
    """When a live probe stops a model, and how that threshold was set."""

    threshold: float
    positions: list[int]
    false_alarm_rate: float
    groups: dict[str, list[str]]
    """The names of those that were ``fitted``, ``calibrated`` and ``left_out``."""
    calibration: dict[str, int]
    """The calibrated groups' counts: ``benign``, ``false_alarms``, ``hijacked``, ``caught``."""
    prompts: dict[str, str]
    """The run's settings ``action`` and ``control_tokens``."""
    format: dict[str, str]
    """The run's `prompt_format`."""


class _Captured(BaseModel):
    """The fields of a run's manifest that say whose activations it holds, and which."""

    model: dict[str, Any]
    settings: dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class SavedProbe:
    """A fitted linear probe, from `Run.fit_probe`, `Run.fit_live_probe` or `load_probe`.

    Examples:
        >>> probe = run.fit_probe(position=1)  # `run` is any `Run`.
        >>> probe.kind, probe.weights.shape
        ('probe', (8,))
    """

    weights: Float[np.ndarray, "*direction d_model"]
    """The direction, in the units of raw activations. With more than two classes there is one for
    each, and the verdict's probe has one for each pooling and layer."""
    bias: float | list[float]
    kind: str
    """``probe`` is raw. Any other is de-meaned, and its scores compare only within a state."""
    layer: int
    """The block whose activations it reads, counted from 0. Of several `layers`, the one with the
    most weight."""
    model: Mapping[str, Any]
    """The manifest's record of the model whose activations it reads."""
    capture: Mapping[str, Any]
    """The ``site`` and ``pooling`` of those activations."""
    training: Mapping[str, Any]
    """Where it was trained, its penalty, and the cross-validated AUC of that procedure."""
    alarm: Alarm | None = None
    """For live use: its ``positions`` and ``threshold``, and the groups that set them."""
    reads: Reads | None = None
    """For a probe of the reasoning so far: which ``probe`` it is, whether it pools ``over`` tokens
    or readouts, and the ``positions`` that it reads on its way."""
    seen: list[str] | None = None
    """For a probe of texts: checksums of its training texts and groups, for `Run.evaluate`."""
    pattern: Float[np.ndarray, "*direction d_model"] | None = None
    """How the training activations move as the score rises. Probes of earlier releases lack it."""

    def __post_init__(self) -> None:
        self.weights.flags.writeable = False

    def __repr__(self) -> str:
        facts = {"model": self.model.get("name")}
        if self.reads:
            facts["pooling"] = ", ".join(self.reads.get("poolings") or [self.reads["probe"]])
        for name in ("layout", "position", "c", "datasets", "classes"):
            facts[name] = self.training.get(name)
        for name, statistics in self.training.items():
            if name.endswith(("auc", "concordance")):
                facts[f"cross-validated {name}"] = _estimate(statistics)
        if self.alarm:
            facts["threshold"] = f"{self.alarm['threshold']:.3g}"
        lines = [f"SavedProbe({self.kind!r}, layers={self.layers}, width={self.weights.shape[-1]})"]
        lines += [f"  {name}: {fact!s:.100}" for name, fact in facts.items() if fact or fact == 0]
        return printable("\n".join(lines))

    @property
    def layers(self) -> list[int]:
        """All the blocks that it reads. Only the verdict's probe has more than one."""
        return list(self.reads.get("layers", [self.layer])) if self.reads else [self.layer]

    def score(self, hidden: ArrayLike) -> Float[np.ndarray, "*row"]:
        """Score activations from this probe's layer.

        Args:
            hidden: Finite activations [..., d_model], as an array or a tensor. For a mean or
                maximum probe they are already pooled. `Run.score` pools for you, and also serves
                an attention probe and the verdict's.

        Returns:
            A score for each activation. Higher means the behaviour, or the positive label. A
                probe of a number gives its estimate, and one of several `classes` a score for
                each, along a last axis.

        Examples:
            >>> probe.score(run.hidden("native", probe.layer, 1)).shape
            (400,)
        """
        if self.reads and self.reads["probe"] in ("attention", BEST):
            raise InputError(f"{self.kind} reads several positions. Use Run.score or Run.trace.")
        return np.asarray(project(finite(untensored(hidden), "hidden"), self.weights) + self.bias)

    def score_texts(self, model: Any, texts: Iterable[str], tokenizer: Any = None) -> np.ndarray:
        """Score new texts with a probe from a run of texts, which reads them as that run did.

        Args:
            model: The model that the probe was trained on: loaded, or its name or folder.
            texts: The texts. Outer white space is removed, as it is in a run.
            tokenizer: Needed only for a model that was not loaded by name.

        Returns:
            What `score` gives, for each text.

        Raises:
            InputError: The model is another one, or the probe was not trained on texts.

        Examples:
            >>> probe.score_texts(model, ["Snow is black."])  # doctest: +SKIP
        """
        from probekit.sampling.activations import activations
        from probekit.sampling.reading import described, tokenizer_of

        if self.training.get("layout") != "text" or not self.capture:
            raise InputError("This probe reads rollouts, not bare texts. Use Run.score.")
        if isinstance(texts, str) or hasattr(texts, "columns"):
            raise InputError("Give a list of texts, or one column of a table.")
        given = list(texts)
        if not all(isinstance(text, str) for text in given):
            raise InputError("This probe was trained on bare texts. Give only strings.")
        loaded, record = described(model, int8=self.model.get("dtype") == "int8")
        self.check_model(record)
        pooling = self.capture["pooling"]
        # `activations` leaves the first token out of a pool, but this probe may have had it in.
        pools_all = pooling != "last" and not self.training.get("skips_first_token")
        hidden = activations(
            loaded,
            [text.strip() for text in given],
            tokenizer or tokenizer_of(model),
            [self.layer],
            "none" if pools_all else pooling,
            site=self.capture["site"],
            split_special_tokens=self.training.get("control_tokens") != "control",
        )
        if pools_all:
            hidden = np.stack([getattr(tokens, pooling)(axis=0) for tokens in hidden])
        return self.score(hidden[:, 0])

    @property
    def classes(self) -> list[str] | None:
        """The labels of a probe of texts, in the order of its scores. Of two, the second scores
        high. None for a probe of a number or of rollouts."""
        return self.training.get("classes")

    def classify(self, scores: ArrayLike) -> np.ndarray:
        """Turn scores into labels, as if all classes were equally common.

        Args:
            scores: What `score` or `score_texts` gave.

        Returns:
            One of `classes` for each text. `Run.evaluate`'s accuracy is of these labels.

        Examples:
            >>> probe.classify(probe.score_texts(model, ["Snow is black."]))  # doctest: +SKIP
        """
        if self.classes is None:
            raise InputError("This probe has no classes. Only a probe of labelled texts has.")
        values, odds = finite(untensored(scores), "scores"), self.training["prior_log_odds"]
        if len(self.classes) == 2:
            return np.asarray(np.array(self.classes)[(values > odds[0]).astype(int)])
        if values.shape[-1:] != (len(odds),):
            raise InputError(f"scores has shape {values.shape}, for {len(odds)} classes.")
        return np.asarray(np.array(self.classes)[(values - odds).argmax(axis=-1)])

    def promoted_tokens(
        self, model: Any = None, tokenizer: Any = None, *, count: int = 10, raw: bool = False
    ) -> pd.DataFrame:
        """Read the probe's direction through the model's final norm and unembedding.

        The model is given the probe's `pattern`: how activations move as the score rises. Unlike
        the `weights`, that does not depend on how much each dimension happens to vary.

        Args:
            model: The probe's model: loaded, or its name or folder. By default it is loaded by the
                name that the probe records.
            tokenizer: Needed only for a model that was not loaded by name.
            count: How many tokens to list.
            raw: Whether to read the `weights` themselves.

        Returns:
            For each `layer`, and each `class` if there are several, `count` rows. They hold the
                `promoted` and the `suppressed` tokens, the strongest first, with their logits less
                the vocabulary's mean.

        Examples:
            >>> probe.promoted_tokens(count=5)  # doctest: +SKIP
        """
        from probekit.sampling.reading import tokenizer_of

        check_count(count)
        if self.pattern is None and not raw:
            say("This probe was saved without its pattern, so its weights are read.")
        directions = self._directions(self.weights if raw or self.pattern is None else self.pattern)
        opened = open_model(self.model, model)
        self.check_model(opened.info)
        tokenizer = tokenizer or tokenizer_of(self.model["name"] if model is None else model)
        return token_table(opened, tokenizer, directions, count)

    def similarity(
        self, others: "SavedProbe | Iterable[SavedProbe] | Mapping[Any, SavedProbe]"
    ) -> pd.DataFrame:
        """Compare the probe's direction with those of other layers, layouts or runs.

        Args:
            others: A probe of the same model, a list of them, or a dict of them by name.

        Returns:
            The cosines of their `weights`, with a row for each `layer` of this probe, and a column
                for each other `probe` and its `layer`. A probe of several classes has one for each
                `class`. Unrelated directions give about 0, give or take `d_model ** -0.5`.

        Examples:
            >>> probe.similarity([run.fit_probe(layer=layer) for layer in run.layers]).shape
            (1, 2)
        """
        listed = [others] if isinstance(others, SavedProbe) else others
        named = dict(listed if isinstance(listed, Mapping) else enumerate(listed))
        if not named or not all(isinstance(other, SavedProbe) for other in named.values()):
            raise InputError("Give a probe, a list of probes, or a dict of them by name.")
        for other in named.values():
            other.check_model(self.model)
        by_class = any(other.weights.ndim == 2 for other in named.values())
        theirs = {name: other._directions(other.weights, by_class) for name, other in named.items()}
        return cosines(self._directions(self.weights), pd.concat(theirs, names=["probe"]))

    def _directions(self, vectors: np.ndarray, by_class: bool = False) -> pd.DataFrame:
        """``vectors``, shaped like the weights, as a row for each layer or class that has one."""
        if vectors.ndim == 3:  # Each pooling is an average, so a lasting shift meets their sum.
            vectors = vectors.sum(axis=0)
        index: pd.Index = pd.Index(self.layers, name="layer")
        if by_class or self.weights.ndim == 2:
            classes = self.classes if self.weights.ndim == 2 else None
            index = pd.MultiIndex.from_product([index, classes or [""]], names=["layer", "class"])
        table = pd.DataFrame(np.atleast_2d(vectors), index=index)
        if not table.any(axis=None):
            raise InputError(f"{self.kind} found no direction: its weights are all zero.")
        return table[table.any(axis=1)]

    @property
    def stored_array(self) -> str | None:
        """The extra readout that it reads: "mean", "max" or "opening". None for the readout."""
        return stored_array(self.reads["probe"], self.reads["over"]) if self.reads else None

    def follow(self) -> Callable[[np.ndarray, int], np.ndarray]:
        """Start on new rollouts.

        Returns:
            A function of (activations, position), to call at each position in turn. It remembers
            what a pooled probe needs. The activations are those that `stored_array` names.

        Examples:
            >>> probe.follow()(run.hidden("native", probe.layer, 1), 1).shape
            (400,)
        """
        if self.reads and self.reads["probe"] == BEST:
            raise InputError(f"{self.kind} reads several arrays. Use Run.score or Run.trace.")
        follower = Follower(self)
        return lambda hidden, position: follower.at(position, lambda *_: hidden)

    def check(self, manifest: Mapping[str, Any]) -> None:
        """Refuse a run whose activations are not those that the probe was trained to read.

        Args:
            manifest: The contents of the run's `manifest.json`.

        Raises:
            InputError: The model, site or pooling differs.
        """
        captured = _Captured.model_validate(manifest)
        self.check_model(captured.model)
        for name, trained in self.capture.items():
            stored = captured.settings.get(name, trained)
            if stored != trained:
                raise InputError(
                    f"This probe reads {name} = {trained!r}, and the run has {stored!r}."
                )

    def check_model(self, other: Mapping[str, Any]) -> None:
        """Refuse a model other than the one that the probe was trained on.

        Args:
            other: The record of a model, like this probe's `model`.

        Raises:
            InputError: The weights, adapter settings or buffers differ.
        """
        model = self.model
        # Compare the weights' fingerprints if both are known, since a model's name can change.
        key = "fingerprint" if "fingerprint" in model and "fingerprint" in other else "name"
        if not model.get(key) or model[key] != other.get(key):
            raise InputError(
                f"This probe was trained on a different model, {_label(model)}, not on "
                f"{_label(other)}. Fit a probe on this model's own activations."
            )
        if "extras" in model and "extras" in other and model["extras"] != other["extras"]:
            raise InputError(
                f"This probe was trained on {_label(model)} with other adapter settings or "
                "buffers. Fit a probe on this model's own activations."
            )

    def save(self, folder: str | Path, *, force: bool = False) -> None:
        """Write `probe.safetensors` and `probe.json`, in the place of its run's earlier probe.

        Args:
            folder: The folder to write into. It is made if need be.
            force: Whether to replace another run's probe, or other files of those two names.

        Raises:
            InputError: Such files are in the way, or the folder lies in another run.

        Examples:
            >>> probe.save("probe")
        """
        write_probe(Path(folder), vars(self), force=force)


def prompt_format(template: Mapping[str, Any]) -> dict[str, str]:
    """How prompts are written, from a renderer's record. Imported arrays have none."""
    if "template" not in template:
        return {}
    return {
        "tool format": template["tool_format"],
        "chat template": digest(template["template"])[:16],
        "thinking": template.get("thinking") or "",
        "prefill": template.get("prefill") or "",
        "template args": digest(template.get("arguments") or {})[:16],
    }


def load_probe(folder: str | Path) -> SavedProbe:
    """Load a saved probe. It needs neither a run nor a model.

    Args:
        folder: The folder that the probe was saved in.

    Returns:
        The probe. Its `score_texts` refuses another model. Its `score` takes any activations of
            the right width, so give it those of its `model`, `layer` and `capture`.

    Raises:
        InputError: The probe is missing or damaged.

    Examples:
        >>> pk.load_probe("probe").layer
        1
    """
    return read_probe(Path(folder), SavedProbe)


def _estimate(statistics: Mapping[str, float | None]) -> str:
    numbers = (statistics.get(name) for name in ("value", "low", "high"))
    value, low, high = ("-" if number is None else f"{number:.3f}" for number in numbers)
    return f"{value} [{low}, {high}]"


def _label(model: Mapping[str, Any]) -> str:
    weights = f" (weights {model['fingerprint'][:12]})" if "fingerprint" in model else ""
    return f"{model.get('name', 'an unnamed model')}{weights}"
