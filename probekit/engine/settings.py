"""Which model runs, where, and what is kept of it."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from probekit.core.settings import Settings


class HubSettings(Settings):
    """Where a model's files are."""

    model: Annotated[str, Field(min_length=1)] = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """A Hugging Face model id, or a folder."""
    revision: str | None = None
    """A branch, tag or commit of the model."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code. A flag only: no file can set it."""


class EngineSettings(HubSettings):
    """All that is needed to load a model and watch its layers."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|spread|cuda(:\d+)?)$")] = "auto"
    """auto, cpu, cuda, cuda:N, mps, or spread for every GPU of the machine."""
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """auto is bfloat16 where the hardware multiplies it natively, else float32. int8 is faster on a
    CPU, and is a slightly different model."""
    backend: Literal["hf", "transformer-lens", "nnsight"] = "hf"
    """The library whose hooks capture hidden states."""
    site: Literal["block", "attention", "mlp"] = "block"
    """Whose output is kept."""
    layers: tuple[NonNegativeInt, ...] = ()
    """Blocks to keep, counted from 0. Default: 4 evenly spaced, or sweep_layers; for texts, all."""
