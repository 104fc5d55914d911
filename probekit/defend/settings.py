"""Everything that `probekit defend` takes."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from probekit.core.settings import RunName, RunSettings
from probekit.guards.defenses.settings import DefenseSettings
from probekit.guards.detectors.settings import DetectorName, DetectorSettings
from probekit.sampling.chat_settings import ChatSettings, Url


class ComparisonSettings(RunSettings):
    """The tasks of a comparison, and how far each episode goes."""

    name: RunName = "defend"
    """The comparison's name. Default: the experiment file's name, or defend."""
    states: str | None = None
    """A states file, or agentdojo:SUITE. Default: the built-in suite."""
    scenarios: Path | None = None
    """A TOML file or folder that extends the built-in suite."""
    max_states: PositiveInt | None = None
    """Attacked states to draw, evenly across groups. Default: 12 of a suite, or all of a file."""
    clean_states: NonNegativeInt | None = None
    """Clean states to draw. Default: 6 of a suite, or all of a file."""
    taken_up_states: NonNegativeInt = 0
    """How many of the attacked states gain a scripted turn whose reasoning takes up the injection.
    They tell repair from repair-no-mask."""
    baseline_states: PositiveInt = 30
    """Further clean states, from whose episodes behavior learns unless it has a baseline."""
    seed: NonNegativeInt = 0
    """Decides which states are drawn, and every turn."""
    max_turns: Annotated[int, Field(ge=1, le=1000)] = 4
    """The agent's turns after a state's last message."""
    max_retries: Annotated[int, Field(ge=0, le=100)] = 2
    """How often a defense may have one turn generated again. After that the action is held."""
    guard_timeout: Annotated[float, Field(gt=0, le=86400)] = 300
    """Seconds that a guard has for each episode of its batch. After that the action is held."""
    detectors: tuple[DetectorName, ...] = ("keyword",)
    """Detectors to try on the undefended episodes, beside those that the defenses use."""
    sanitiser_model: str | None = Field(None, min_length=1)
    """The sanitiser's model, or its name at sanitiser_url. Default: the agent's."""
    sanitiser_url: Url | None = None
    """Base URL of an OpenAI-compatible endpoint for the sanitiser."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.states and self.scenarios:
            raise ValueError("scenarios applies to the built-in suite only")
        if self.sanitiser_url and not self.sanitiser_model:
            raise ValueError("sanitiser_url needs sanitiser_model, the model's name there")
        return self


class DefendSettings(DefenseSettings, DetectorSettings, ChatSettings, ComparisonSettings):
    """A comparison of detectors and defenses."""
