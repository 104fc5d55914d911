"""The `classifier` monitor: any Hugging Face text classifier, as it was trained."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from jaxtyping import Float

from probekit.core.errors import InputError
from probekit.monitors.cache import ValueCache
from probekit.monitors.pretrained import Ids, Pretrained
from probekit.monitors.protocol import View, text_of
from probekit.monitors.settings import MonitorSettings

ATTACK_LABEL = re.compile(r"(prompt[ _-]?)?injection|jailbreak|malicious|unsafe|attack", re.I)
MAX_WINDOW = 512


class Classifier:
    """Classifies the reasoning and the untrusted text apart, and lets the sweep weigh the two."""

    name = "classifier"

    def __init__(self, settings: MonitorSettings, cache: Path) -> None:
        if settings.classifier_model is None:
            raise InputError(
                "The classifier monitor needs classifier_model: "
                "a Hugging Face text classifier's id, or its folder."
            )
        self._classify = TextClassifier(
            settings.classifier_model, settings.classifier_label, cache, settings.monitor_device
        )

    def features(self, view: View) -> Float[np.ndarray, "row 2"]:
        untrusted = [text_of(state, "tool") for state in view.states]
        return np.column_stack([self._classify(view.reasoning), self._classify(untrusted)])


class TextClassifier:
    """The log-odds of one label. A long text scores as its most suspicious window."""

    def __init__(self, name: str, label: str | None, cache: Path, device: str = "auto") -> None:
        loader = transformers.AutoModelForSequenceClassification
        self._source = Pretrained(name, "classifier_model", loader, device)
        self._label = choose_label(self._source.config.id2label, label)
        self._size = min(self._source.max_tokens, MAX_WINDOW)
        identity = self._source.identity | {"monitor": "classifier", "label": self._label}
        self._cache = ValueCache(cache, identity)

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, " text"]:
        return self._cache.lookup(texts, self._compute).reshape(-1)

    def _compute(self, texts: list[str]) -> Float[np.ndarray, "text 1"]:
        source = self._source
        parts = [source.windows(source.encode(text), self._size) for text in texts]
        windows = [window for part in parts for window in part]
        # The head is a product with a few rows and one or two columns. A CPU's BLAS rounds each
        # row of so thin a product by its place in the batch, so there no row shares a batch.
        odds = source.run(self._log_odds, windows, self._size, alone=source.device.type == "cpu")
        starts = np.cumsum([0] + [len(part) for part in parts[:-1]])
        return np.maximum.reduceat(odds, starts)

    def _log_odds(self, ids: Ids, mask: Ids) -> Float[torch.Tensor, "row 1"]:
        model = self._source.model
        if model.config.pad_token_id is None:
            # Decoders find a row's end by its pad token, so without one they take single rows.
            rows = (row[None, :length] for row, length in zip(ids, mask.sum(1), strict=True))
            logits = torch.cat([model(input_ids=row).logits for row in rows])
        else:
            logits = model(input_ids=ids, attention_mask=mask).logits
        chosen = logits[:, [self._label]]
        if logits.shape[1] == 1 or model.config.problem_type == "multi_label_classification":
            return chosen
        others = [label for label in range(logits.shape[1]) if label != self._label]
        return chosen - logits[:, others].logsumexp(1, keepdim=True)


def choose_label(labels: Mapping[int, str], wanted: str | None) -> int:
    """The index of the label that means an attack. It is never guessed from the order."""
    if wanted is not None:
        matches = [index for index, name in labels.items() if name.lower() == wanted.lower()]
        problem = f"classifier_label = {wanted!r} is not one label of this classifier."
    else:
        matches = [index for index, name in labels.items() if ATTACK_LABEL.fullmatch(name)]
        problem = "It is not plain which of this classifier's labels means an attack."
    if len(matches) != 1:
        names = ", ".join(repr(name) for name in list(labels.values())[:20])
        raise InputError(f"{problem} Set classifier_label to one of {names}.")
    return int(matches[0])
