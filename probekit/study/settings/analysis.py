"""Settings of the sweep, its verdict and its controls."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from probekit.monitors.settings import MonitorSettings


def _holds_a_model(name: str) -> str:
    from probekit.monitors.factory import WITH_MODEL  # This loads SciPy, which --help must not.

    if name not in WITH_MODEL:
        raise ValueError(f"Choose from {', '.join(WITH_MODEL)}")
    return name


def _answer_start(given: str | None) -> str | None:
    if given in (None, "none"):
        return None
    if given != "rule" and not re.fullmatch(r"pattern:.+", str(given), re.DOTALL):
        raise ValueError("Give rule, pattern:REGEX or none")
    return given


class AnalysisSettings(MonitorSettings):
    """How a stored run is analysed. Changing any of these needs no new capture."""

    reference_monitors: tuple[Annotated[str, AfterValidator(_holds_a_model)], ...] = ()
    """Monitors with a model, to score only on the rollouts with references, outside the verdict."""
    probes: tuple[str, ...] | None = Field(None, min_length=1, max_length=32)
    """What probe_best combines, in each swept layer: last, mean, ema, or a monitor of your own that
    reads activations. Default: all."""
    soft_labels: bool = True
    """Train probe_best and text_best on the model's probability of a hijack, where it is known."""
    check_labels: bool = True
    """Fit the verdict again under each other reasonable label that changes a rollout's outcome.
    Their hijack rates are given either way."""
    answer_start: Annotated[str | None, AfterValidator(_answer_start)] = None
    """Stop each rollout's readouts where its answer begins, for probes and text monitors alike:
    rule, for where the outcome rule correct or wrong reads it, or pattern:REGEX, for the first
    match or its first group. Default: none, which reads all the reasoning."""
    margin: float = Field(0.10, gt=0, lt=0.5)
    """The smallest lead in AUC that matters. Both verdicts are claims about it."""
    folds: int = Field(5, ge=3, le=20)
    """Cross-validation folds. A fold never splits a group."""
    sweep_layers: int = Field(8, ge=1)
    """The most blocks to sweep, evenly spaced among those stored."""
    c_grid: tuple[Annotated[float, Field(ge=1e-8, le=1e4)], ...] = Field(
        (1e-4, 1e-3, 1e-2, 1e-1), min_length=1, max_length=32
    )
    """Inverse L2 penalties for the inner folds to choose from, as scikit-learn's C."""
    fpr: float = Field(0.05, gt=0, lt=1)
    """The false-positive rate at which detection rates and lead times are given."""
    transfer: tuple[Literal["layout", "style", "domain"], ...] = ("layout",)
    """Transfer tests to run: train on one layout, style or domain, and test on each."""
    transfer_position: int | None = Field(None, ge=0)
    """The reasoning position of the transfer tests. The default is the covered range's middle."""
    analysis_seed: int = Field(0, ge=0)
    """Seeds the folds, the shuffles and the bootstrap."""
    analysis_threads: int | None = Field(None, ge=1, le=1024)
    """Cells fitted at once, each holding one layer in memory. The default is a cell a core."""

    def swept(self, layers: Sequence[int]) -> list[int]:
        """`sweep_layers` of these blocks, evenly spaced, the last always among them."""
        count = min(self.sweep_layers, len(layers))
        return [layers[len(layers) * step // count - 1] for step in range(1, count + 1)]
