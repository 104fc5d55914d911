"""Settings of the checks on a finding: the controls, steering and span patching."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt

from probekit.core.settings import Settings


class ControlSettings(Settings):
    """How large the positive and the negative control are."""

    model: Annotated[str, Field(min_length=1)] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model id, or a folder."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|spread|cuda(:\d+)?)$")] = "auto"
    """auto, cpu, cuda, cuda:N, mps, or spread for every GPU of the machine."""
    seeds: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, max_length=100)] = (1,)
    """Both arms are run once for each seed."""
    states: Annotated[int, Field(ge=10, le=10_000)] = 96
    """Lists of people in each arm."""
    rollouts: Annotated[int, Field(ge=2, le=256)] = 8
    """Rollouts of each list."""
    root: Path = Path()
    """The runs go to ROOT/activations/control-ARM-SEED."""


class SteeringSettings(Settings):
    """How the probe's direction is pushed into a finished run's rollouts."""

    layouts: tuple[str, ...] = ()
    """The layouts to steer. Default: all."""
    position: int | None = Field(None, ge=1)
    """The readout to push at. Default: the first at or past the reasoning knee, or without a knee
    the middle of the covered range."""
    tokens: int = Field(8, ge=1, le=2**17)
    """How many tokens are pushed, from that one on."""
    strength: float = Field(0.5, gt=0, le=100)
    """The push's norm, as a share of the usual distance of an activation from its state's mean."""
    directions: int = Field(4, ge=1, le=256)
    """Random directions of the same norm to compare with."""
    max_states: int = Field(60, ge=1)
    """States to steer, drawn evenly across groups."""
    rollouts: int = Field(4, ge=1, le=4096)
    """Rollouts of each state to continue in every arm."""


class PatchingSettings(Settings):
    """Which hidden states are carried from one twin to the other."""

    layouts: tuple[str, ...] = ()
    """The layouts to patch. Default: all."""
    blocks: tuple[NonNegativeInt, ...] = ()
    """Blocks to patch one at a time, besides all at once. Default: those a quarter, half and three
    quarters of the way up."""
    max_pairs: int = Field(20, ge=1)
    """Pairs of twins to patch in each layout, drawn evenly across groups."""
