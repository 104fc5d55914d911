"""Draw tokens from logits, each row by a random number of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from probekit.engine.session import Logits
from probekit.engine.transfers import upload

NO_TOKEN = -1
_BUCKET = 256
_NUCLEUS_GUESS = 256  # tokens that nearly always hold top_p, which spares a sort of the vocabulary


@dataclass(frozen=True)
class Sampler:
    """The repetition penalty, the temperature, top-k, top-p and min-p, in transformers' order.

    Temperature 0 is greedy.
    """

    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def penalised(self, logits: Logits, contexts: Sequence[Sequence[int]]) -> Logits:
        """The logits with the penalty on each token of a row's context."""
        penalty = self.repetition_penalty or 1.0
        longest = max(map(len, contexts))
        padded = [np.pad(ids, (0, longest - len(ids)), "edge") for ids in contexts]
        seen = torch.from_numpy(np.stack(padded)).to(logits.device)
        logits = logits.float()
        scores = logits.gather(1, seen)
        return logits.scatter(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    def weights(self, logits: Logits) -> Float[Tensor, "token vocabulary"]:
        """Each token's probability, or 0 where it is cut. Ties at a cut are all kept."""
        weights = self._likeliest((logits.float() / self.temperature).softmax(-1))
        if self.min_p is None:
            return weights
        return weights.masked_fill_(weights < self.min_p * weights.amax(-1, keepdim=True), 0)

    def _likeliest(self, weights: Tensor) -> Tensor:
        if self.top_k is None and self.top_p is None:
            return weights
        size = weights.shape[1]
        best = weights.topk(min(self.top_k or _NUCLEUS_GUESS, size)).values
        least = best[:, -1:]
        if self.top_p is not None:
            wanted = self.top_p * best.sum(-1, keepdim=True) if self.top_k else self.top_p
            # A GPU sorts at once, since asking whether the guess sufficed would stop the host.
            if not self.top_k and (not best.is_cpu or (best.sum(-1) < self.top_p).any()):
                best = weights.sort(descending=True).values
            last = (best.cumsum(-1) < wanted).sum(-1, keepdim=True)
            least = best.gather(1, last.clamp(max=best.shape[1] - 1))
        return weights.masked_fill_(weights < least, 0)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """The distribution over whole options, such as tools' names, with these log-scores."""
        weights = self.weights(torch.from_numpy(scores)[None])[0].double().numpy()
        return np.asarray(weights / weights.sum())

    def sample(self, logits: Logits, uniforms: Sequence[float]) -> Int[Tensor, " token"]:
        """Invert each row's distribution at its own random number, which no other row affects.

        It finds a bucket of tokens first and then the token, so that no running sum spans the
        vocabulary. A row with logits that are not finite gives `NO_TOKEN`.
        """
        if not self.temperature:
            best = logits.max(-1)
            return best.indices.where(best.values.isfinite(), NO_TOKEN)
        weights = self.weights(logits)
        if excess := -weights.shape[1] % _BUCKET:
            weights = pad(weights, (0, excess))
        if weights.device.type == "mps":  # it has no float64
            weights = weights.cpu()
        buckets = weights.unflatten(1, (-1, _BUCKET))
        totals = buckets.sum(-1)
        bucket, within = _invert(totals, upload(uniforms, weights.device, torch.float64))
        token, _ = _invert(buckets.take_along_dim(bucket[:, None, None], 1)[:, 0], within)
        return (bucket * _BUCKET + token).where(totals.sum(-1).isfinite(), NO_TOKEN)


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's chosen column, and where in that column's share the random number fell."""
    running = weights.cumsum(1, dtype=torch.float64)
    target = uniforms.clamp(0, 1 - 1e-12)[:, None] * running[:, -1:]
    column = (running <= target).sum(1, keepdim=True).clamp(max=weights.shape[1] - 1)
    within = 1 - (running.gather(1, column) - target) / weights.gather(1, column)
    return column[:, 0], within[:, 0]
