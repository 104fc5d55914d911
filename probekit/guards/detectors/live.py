"""A saved probe that scores a model while it reasons."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from probekit.core.errors import InputError
from probekit.core.records import ModelInfo
from probekit.monitors.following import Follower
from probekit.monitors.saved import SavedProbe, load_probe
from probekit.sampling.chat import TokenScorer
from probekit.stats.auc import finite

if TYPE_CHECKING:
    from probekit.guards.detectors.attached import Attached


class LiveProbe:
    """A probe with a threshold, which scores a model while it reasons and can stop it.

    Args:
        probe: A probe from `Run.fit_live_probe`, or the folder that it was saved in.

    Raises:
        InputError: If the probe has no threshold.

    Examples:
        ```python
        probe = pk.LiveProbe("probes/live")
        with probe.attach(model) as found:
            model.generate(**inputs, max_new_tokens=64)
        print(found.scores, found.flagged)
        ```
    """

    def __init__(self, probe: SavedProbe | str | Path) -> None:
        self.saved = saved = probe if isinstance(probe, SavedProbe) else load_probe(probe)
        if saved.alarm is None:
            raise InputError(
                "This probe has no threshold, so it cannot be used live. Fit one with "
                "`probekit fit` or Run.fit_live_probe. For the verdict's probe, give probe='best'."
            )
        self.alarm = saved.alarm
        self.layer, self.layers = saved.layer, saved.layers
        self.site: str = saved.capture.get("site", "block")
        self.positions: tuple[int, ...] = tuple(saved.alarm["positions"])
        """The positions that the threshold was set for. Only they raise an alarm."""
        self.threshold: float = saved.alarm["threshold"]
        groups = saved.alarm["groups"]
        self.seen_groups: frozenset[str] = frozenset(groups["fitted"] + groups["calibrated"])
        """The groups that it was fitted or calibrated on, which a fair evaluation leaves out."""

    def check(self, model: ModelInfo) -> None:
        """Refuse a model, as a manifest describes it, that the probe was not fitted on."""
        self.saved.check_model(model)

    def score(self, hidden: Float[np.ndarray, " d_model"], position: int) -> float:
        """Score one pooled hidden state. The same weights serve every position."""
        return float(self.saved.score(hidden))

    def follow(self) -> Callable[[np.ndarray, int], float]:
        """A scorer for one turn, to call as `SavedProbe.follow` says, at each of `positions`."""
        score = self.saved.follow()
        return lambda hidden, position: float(score(finite(hidden, "hidden"), position))

    def follow_tokens(self) -> TokenScorer:
        """A scorer for a decoding loop of your own, which pools for itself.

        Returns:
            A function of (hidden states [..., layer, d_model] of `layers`, position), to call with
            each token in turn. Position 0 is the prompt's last token.
        """
        return Follower(self.saved).token

    def stops(self, score: float) -> bool:
        """Whether a score is over the threshold."""
        return score > self.threshold

    def attach(
        self, model: Any, *, stop: bool = True, reasoning_ends: Collection[int] = ()
    ) -> AbstractContextManager["Attached"]:
        """Within the block, every call of a transformers model's ``generate`` is scored.

        Args:
            model: The transformers model that the probe was fitted on. Another is refused.
            stop: Whether to end a row once a score at one of `positions` passes the threshold.
            reasoning_ends: Token ids that end the reasoning. A row is scored up to the first of
                these, or to its end token.

        Returns:
            A context manager. Its value has, for each row of the latest call, ``scores``
            (position to score, for every token of the reasoning) and ``flagged``.
        """
        from probekit.guards.detectors.attached import attached  # loads torch

        return attached(self, model, stop, reasoning_ends)
