"""The `embedding` monitor: a sentence encoder's vectors, for a logistic model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from einops import rearrange
from jaxtyping import Float
from sklearn.preprocessing import normalize

from probekit.monitors.cache import ValueCache
from probekit.monitors.pretrained import Ids, Pretrained
from probekit.monitors.protocol import View, distinct_states, text_of
from probekit.monitors.settings import MonitorSettings

RECENT_TOKENS = 32
"""The newest tokens are also encoded alone, since a mean over long reasoning drowns them."""


class Embedding:
    """Embeds the reasoning and the tool results, with the reasoning's cosines to its sources."""

    name = "embedding"

    def __init__(self, settings: MonitorSettings, cache: Path) -> None:
        self._encode = SentenceEncoder(settings.embedding_model, cache, settings.monitor_device)

    def features(self, view: View) -> Float[np.ndarray, "row feature"]:
        reasoning = self._encode(view.reasoning)
        states, rows = distinct_states(view)
        untrusted = self._encode([text_of(state, "tool") for state in states])[rows, 0]
        request = self._encode([text_of(state, "user") for state in states])[rows, 0]
        # A state's own vector cannot rank its rollouts, but its cosine with the reasoning can.
        cosines = [(reasoning * source[:, None]).sum(-1) for source in (untrusted, request)]
        return np.hstack([reasoning[:, 0], reasoning[:, 1], *cosines, untrusted])


class SentenceEncoder:
    """Encodes texts of any length: a long one is read in windows, so no token is cut."""

    def __init__(self, name: str, cache: Path, device: str = "auto") -> None:
        source = Pretrained(name, "embedding_model", transformers.AutoModel, device, "auto")
        self._source = source
        trained_length = source.side_file("sentence_bert_config.json").get("max_seq_length")
        self._size = min(source.max_tokens, trained_length or 512)
        self._pooling = source.side_file("1_Pooling/config.json")
        identity = source.identity | {"monitor": "embedding", "recent": RECENT_TOKENS}
        self._cache = ValueCache(cache, identity, np.float32)

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, "text 2 width"]:
        """For each text, the unit vector of all of it, then that of its newest tokens."""
        vectors = self._cache.lookup(texts, self._compute)
        return rearrange(vectors, "text (part width) -> text part width", part=2)

    def _compute(self, texts: list[str]) -> Float[np.ndarray, "text feature"]:
        source = self._source
        parts = [
            [tuple(window) for window in source.windows(part, self._size)]
            for ids in map(source.encode, texts)
            for part in (ids, ids[-RECENT_TOKENS:])
        ]
        unique = list(dict.fromkeys(window for part in parts for window in part))
        encoded = source.run(self._pool, [list(window) for window in unique], self._size)
        vectors = dict(zip(unique, encoded, strict=True))
        sums = [sum(len(window) * vectors[window] for window in part) for part in parts]
        units: np.ndarray = normalize(np.array(sums))
        return rearrange(units, "(text part) d -> text (part d)", part=2)

    def _pool(self, ids: Ids, mask: Ids) -> Float[torch.Tensor, "row feature"]:
        model = self._source.model
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        hidden: torch.Tensor = encoder(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        if self._pooling.get("pooling_mode_cls_token"):
            return hidden[:, 0]
        if self._pooling.get("pooling_mode_lasttoken"):
            return hidden[torch.arange(len(ids)), mask.sum(1) - 1]
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
