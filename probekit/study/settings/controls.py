"""Settings of `probekit controls`."""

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
