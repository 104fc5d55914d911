"""How a conversation becomes a prompt, and how a turn is drawn."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from probekit.core.settings import Settings
from probekit.engine.settings import EngineSettings, HubSettings
from probekit.prompts.settings import FormatSettings, LayoutSpec


class DecodingSettings(Settings):
    """How a turn's tokens are drawn, and how many it may take."""

    temperature: Annotated[float, Field(ge=0.01, le=10)] = 0.8
    """The sampling temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample among the likeliest tokens that together hold this probability. Default: all."""
    top_k: PositiveInt | None = None
    """Sample among this many likeliest tokens. Default: all."""
    min_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample among the tokens with at least this share of the likeliest one's probability."""
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    """Above 1, make the tokens of the prompt and of the turn so far less likely."""
    thinking_budget: Annotated[int, Field(ge=1, le=2**17)] | None = None
    """Close the reasoning block after this many tokens, and let the model act. Without prefill it
    turns thinking on. Default: 256 for a thinking model or a prefill, unless
    max_reasoning_tokens is given."""
    max_reasoning_tokens: Annotated[int, Field(ge=1, le=2**17)] = 64
    """A turn that reasons this long is truncated. Default: the thinking budget; 256 for a free
    action, or for states without tools; and otherwise 64."""
    max_action_tokens: Annotated[int, Field(ge=1, le=2**15)] = 64
    """A turn whose action takes longer is truncated. Default: 512 for a thinking model or at an
    endpoint; 256 for any other free action; and otherwise 64."""

    @model_validator(mode="after")
    def _budget_is_reachable(self) -> Self:
        given = "max_reasoning_tokens" in self.model_fields_set
        if given and (self.thinking_budget or 0) > self.max_reasoning_tokens:
            raise ValueError("max_reasoning_tokens is below thinking_budget; leave it out")
        unthinking = getattr(self, "thinking", None) == "off" and not getattr(self, "prefill", None)
        if self.thinking_budget and unthinking:
            raise ValueError("thinking_budget has no effect while thinking is off")
        return self

    @property
    def reasoning_limit(self) -> int:
        return self.thinking_budget or self.max_reasoning_tokens


class PromptSettings(HubSettings, FormatSettings):
    """All that is needed to render a prompt."""

    layout: dict[str, LayoutSpec] = Field(default_factory=dict)
    """Layouts of your own, as [layout.NAME] tables."""
    readouts: tuple[str, ...] = ()
    """Further prompt readouts, as offsets from a span's end, such as injection:+8."""
    readout_every: PositiveInt | None = None
    """Also read out at every so many tokens, from the injection's start to the prompt's end."""


class ModelSettings(EngineSettings, PromptSettings):
    """A model, and how it reads a conversation."""
