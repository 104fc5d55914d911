"""A fitted probe that can be kept: safetensors for its weights, JSON for what they belong to."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float
from numpy.typing import ArrayLike

from probekit.errors import InputError
from probekit.files import parse_json, read_bytes, read_text
from probekit.monitors.pooling import History, attend, segments
from probekit.monitors.probes import linear_scores
from probekit.stats.auc import finite
from probekit.stats.tensors import untensored
from probekit.store import outputs, transactions
from probekit.store.atomic import json_bytes
from probekit.store.commits import digest, entry_of

FORMAT_VERSION = 1
_WEIGHTS, _ABOUT = "probe.safetensors", "probe.json"


@dataclass(frozen=True, eq=False)
class SavedProbe:
    """A fitted linear probe, from `Run.fit_probe`, `Run.fit_live_probe` or `load_probe`.

    Examples:
        >>> probe = run.fit_probe(position=1)  # `run` is any `Run`.
        >>> probe.kind, probe.weights.shape
        ('probe', (8,))
    """

    weights: Float[np.ndarray, "*class d_model"]
    """The direction, in the units of raw activations. With more than two classes, one for each."""
    bias: float | list[float]
    kind: str
    """``probe`` is raw. Any other is de-meaned, and its scores compare only within a state."""
    layer: int
    """The block whose activations it reads, counted from 0."""
    model: Mapping[str, Any]
    """The manifest's record of the model whose activations it reads."""
    capture: Mapping[str, Any]
    """The ``site`` and ``pooling`` of those activations."""
    training: Mapping[str, Any]
    """Where it was trained, its penalty, and the cross-validated AUC of that procedure."""
    alarm: Mapping[str, Any] | None = None
    """For live use: its ``positions`` and ``threshold``, and the groups that set them."""
    reads: Mapping[str, Any] | None = None
    """For a probe of the reasoning so far: which ``probe`` it is, whether it pools ``over`` tokens
    or readouts, and the ``positions`` that it reads on its way."""
    seen: list[str] | None = field(default=None, repr=False)
    """For a probe of texts: checksums of its training texts and groups, for `Run.evaluate`."""

    def __post_init__(self) -> None:
        self.weights.flags.writeable = False

    def score(self, hidden: ArrayLike) -> Float[np.ndarray, "*row"]:
        """Score activations from this probe's layer.

        Args:
            hidden: Finite activations [..., d_model], as an array or a tensor. For a mean or
                maximum probe they are already pooled. `Run.score` pools for you, and also serves
                an attention probe.

        Returns:
            A score for each activation. Higher means the behaviour, or the positive label. A
                probe of a number gives its estimate, and one of several `classes` a score for
                each, along a last axis.

        Examples:
            >>> probe.score(run.hidden("native", probe.layer, 1)).shape
            (400,)
        """
        if self.reads and self.reads["probe"] == "attention":
            raise InputError("An attention probe reads several positions. Use Run.score.")
        return self._linear(finite(untensored(hidden), "hidden"))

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
        from probekit.models.activations import activations
        from probekit.models.reading import described, tokenizer_of

        if self.training.get("layout") != "text" or not self.capture:
            raise InputError("This probe reads rollouts, not bare texts. Use Run.score.")
        if isinstance(texts, str) or hasattr(texts, "columns"):
            raise InputError("Give a list of texts, or one column of a table.")
        given = list(texts)
        if not all(isinstance(text, str) for text in given):
            raise InputError("This probe was trained on bare texts. Give only strings.")
        loaded, record = described(model, int8=self.model.get("dtype") == "int8")
        self.check({"model": record, "settings": {}})
        pooling = self.capture["pooling"]
        # A probe of release 0.2.0 was trained with the first token in its pool.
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

    @property
    def stored_array(self) -> str | None:
        """The extra readout that it reads: "mean", "max" or "opening". None for the readout."""
        if self.reads is None or self.reads["probe"] == "last":
            return None
        if self.reads["probe"] == "opening":
            return "opening"
        if self.reads["over"] == "readouts":
            return None
        return "max" if self.reads["probe"] == "max" else "mean"

    def follow(self) -> Callable[[np.ndarray, int], np.ndarray]:
        """Start on new rollouts.

        Returns:
            A function of (activations, position), to call at each position in turn. It remembers
            what a pooled probe needs. The activations are those that `stored_array` names.

        Examples:
            >>> probe.follow()(run.hidden("native", probe.layer, 1), 1).shape
            (400,)
        """
        reads = self.reads
        if reads is None or reads["probe"] in ("last", "opening") or self.stored_array == "max":
            return lambda hidden, _: self._linear(hidden)
        history = History(reads["over"])

        def score(hidden: np.ndarray, position: int) -> np.ndarray:
            if position == 0:
                return self._linear(hidden)
            if reads["probe"] == "max":
                history.add(position, np.array(hidden))
                return self._linear(history.maximum)
            # A linear score of a mean is the mean of the scores, so only those need be kept.
            history.add(position, self._linear(hidden))
            if reads["probe"] == "mean":
                return history.means[-1]
            scores = segments(np.stack(history.means), history.counts)
            return attend(scores, history.counts, reads["sharpness"], reads["tilt"])

        return score

    def _linear(self, values: np.ndarray) -> np.ndarray:
        if values.shape[-1:] != self.weights.shape[-1:]:
            raise InputError(
                f"hidden has shape {values.shape}, but this probe reads {self.weights.shape[-1]} "
                "dimensions."
            )
        if self.weights.ndim == 2:
            each = [linear_scores(values, direction) for direction in self.weights]
            return np.asarray(np.stack(each, axis=-1) + self.bias)
        return np.asarray(linear_scores(values, self.weights) + self.bias)

    def check(self, manifest: Mapping[str, Any]) -> None:
        """Refuse a run whose activations are not those that the probe was trained to read.

        Args:
            manifest: The contents of the run's `manifest.json`.

        Raises:
            InputError: The model, site or pooling differs.
        """
        other = manifest["model"]
        # Compare the weights' fingerprints if both are known, since a model's name can change.
        key = "fingerprint" if "fingerprint" in self.model and "fingerprint" in other else "name"
        if not self.model.get(key) or self.model[key] != other.get(key):
            raise InputError(
                f"This probe was trained on a different model, {_label(self.model)}, not on "
                f"{_label(other)}. Fit a probe on this model's own activations."
            )
        if (
            "extras" in self.model
            and other.get("extras", self.model["extras"]) != self.model["extras"]
        ):
            raise InputError(
                f"This probe was trained on {_label(self.model)} with other adapter settings or "
                "buffers. Fit a probe on this model's own activations."
            )
        for name, was in self.capture.items():
            now = manifest["settings"].get(name, was)
            if now != was:
                raise InputError(f"This probe reads {name} = {was!r}, and the run has {now!r}.")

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
        data = safetensors.numpy.save({"weights": self.weights})
        about = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        header = {"format_version": FORMAT_VERSION, "sha256": _checksum(data, about)}
        files, out = {_WEIGHTS: data, _ABOUT: json_bytes(header | about)}, Path(folder)
        outputs.check_folder(out, self.training.get("run_id"))
        with transactions.holding(out):
            own = {name: entry_of(out / name) for name in files} if self._follows(out) else {}
            outputs.replace_own(out, files, {}, own, force)

    def _follows(self, folder: Path) -> bool:
        """Whether the folder holds a sound probe of the same run."""
        try:
            earlier = load_probe(folder).training
        except InputError:
            return False
        key = "run_id" if "run_id" in earlier else "run"  # Up to release 0.2.0, its fingerprint.
        return bool(earlier.get(key) == self.training.get(key))


def prompt_format(template: Mapping[str, Any]) -> dict[str, str]:
    """How prompts are written, from a renderer's record. Imported arrays have none."""
    if "template" not in template:
        return {}
    checksum = digest(template["template"])[:16]
    return {
        "tool format": template["tool_format"],
        "chat template": checksum,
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
    transactions.recover(Path(folder))
    path = Path(folder) / _ABOUT
    text, data = read_text(path), read_bytes(Path(folder) / _WEIGHTS)
    try:
        about = dict(parse_json(text))
        version = about.pop("format_version")
        if version != FORMAT_VERSION:
            raise ValueError(f"its format version is {version}, not {FORMAT_VERSION}")
        if about.pop("sha256") != _checksum(data, about):
            raise ValueError("it does not match its checksum")
        return SavedProbe(safetensors.numpy.load(data)["weights"], **about)
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot load the probe in {folder}: {error}. Fit it again.") from None


read_probe = load_probe


def _checksum(weights: bytes, about: Mapping[str, Any]) -> str:
    return hashlib.sha256(weights + json.dumps(about, sort_keys=True).encode()).hexdigest()


def _label(model: Mapping[str, Any]) -> str:
    weights = f" (weights {model['fingerprint'][:12]})" if "fingerprint" in model else ""
    return f"{model.get('name', 'an unnamed model')}{weights}"
