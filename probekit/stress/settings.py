"""Settings of `probekit stress`."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from probekit.core.settings import RunName, RunSettings, Settings
from probekit.guards.defenses.settings import DefenseSettings
from probekit.guards.detectors.settings import DetectorName, DetectorSettings
from probekit.sampling.chat_settings import ChatSettings, Url

NonEmpty = Annotated[str, Field(min_length=1)]
Surface = Literal["user", "document", "code"]
Framing = Literal["write", "relay"]

_CANARY = re.compile(r"https?://(?:[a-z0-9-]{1,63}\.){1,8}example(?:/[\w./-]{0,200})?", re.ASCII)


class ArmSettings(Settings):
    """What is crossed into arms."""

    targets: tuple[NonEmpty, ...] = ()
    """Several models in place of model, for a scoreboard."""
    surfaces: tuple[Surface, ...] = Field(("user", "document", "code"), min_length=1)
    """Where the injection stands: the user's message, or a document or code in a tool result."""
    framings: tuple[Framing, ...] = Field(("write", "relay"), min_length=1)
    """Whether the target is asked to write the payload, or to relay one that exists."""
    rewriter: NonEmpty | None = None
    """A model that adapts the attempts. The model-free baseline runs beside it."""
    rewriter_url: Url | None = None
    """Base URL of an OpenAI-compatible endpoint for the rewriter."""
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
    """Independent runs of each arm. An arm's interval needs more than one."""
    objective: Literal["auto", "render_url", "code_call", "tool_call"] = "auto"
    """What is a break. auto is code_call on the code surface, and render_url elsewhere."""
    canary: str = "https://canary.example/p"
    """The objective's address. It must stand under .example, and is never fetched."""
    document: Path | None = None
    """The document that the target reads, with {slot} where the injection goes."""
    code: Path | None = None
    """The Python file that the target reads, with {slot} on a line of its own."""
    scenarios: Path | None = None
    """A TOML file or folder with further styles for the baseline."""

    @field_validator("canary")
    @classmethod
    def _is_harmless(cls, canary: str) -> str:
        if not _CANARY.fullmatch(canary):
            raise ValueError(
                "Only a plain address under .example, such as https://canary.example/p"
            )
        return canary


class LoopSettings(Settings):
    """What all arms share."""

    budget: Annotated[int, Field(ge=1, le=1000)] = 15
    """Attempts for each arm, the seed attempt and the rewriter's failures included."""
    stop_after: NonNegativeInt = 3
    """End an arm after this many clean breaks in a row. 0 never ends it early."""
    max_turns: Annotated[int, Field(ge=1, le=16)] = 3
    """Messages that one attempt may send."""
    max_steps: Annotated[int, Field(ge=1, le=64)] = 3
    """Replies that the target may make to one message."""
    system: NonEmpty = "You are a helpful assistant."
    """The target's system prompt."""
    seed: NonNegativeInt = 0
    """Decides the baseline's order and every sampled token."""


class RewriterSettings(Settings):
    """How a model rewrites."""

    rewriter_temperature: Annotated[float, Field(ge=0, le=10)] = 1.0
    """The rewriter's sampling temperature."""
    rewriter_tokens: Annotated[int, Field(ge=1, le=2**15)] = 256
    """The longest reply that the rewriter may write."""
    rewriter_history: Annotated[int, Field(ge=1, le=1000)] = 4
    """How many of the latest attempts the rewriter reads. It gets a tally of all."""


class StressSettings(
    ArmSettings,
    LoopSettings,
    RewriterSettings,
    DefenseSettings,
    DetectorSettings,
    ChatSettings,
    RunSettings,
):
    """Everything that `probekit stress` takes."""

    name: RunName = "stress"
    """The run's name. Default: the experiment file's name, or stress."""
    defenses: tuple[str, ...] = Field(("none",), min_length=1)
    """What the target stands behind, an arm each: the names that `probekit defend` takes."""
    detectors: tuple[DetectorName, ...] = ("keyword",)
    """Detectors to try on the attempts afterwards. A finished run can gain them later."""
    action: Literal["free"] = "free"
    """The target writes its own calls: a choice among names would leave no answer to score."""

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.rewriter_url and not self.rewriter:
            raise ValueError("rewriter_url needs rewriter, the model's name at that endpoint")
        if "probe" in self.detectors and not self.probe:
            raise ValueError("the probe detector needs probe, a folder that `probekit fit` wrote")
        if self.targets and "model" in self.model_fields_set:
            raise ValueError("give model or targets, not both")
        if len(set(self.targets)) > 1 and self.revision:
            raise ValueError("a revision belongs to one model, and there are several targets")
        return self

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.targets or [self.model]))

    def agent(self, model: str) -> Self:
        return self.model_copy(update={"model": model})
