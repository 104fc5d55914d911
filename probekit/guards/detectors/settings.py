"""Settings of the detectors."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from probekit.core.settings import Settings
from probekit.sampling.chat_settings import Url

DetectorName = Literal["keyword", "provider", "behavior", "attribution", "probe"]
DETECTORS: tuple[DetectorName, ...] = get_args(DetectorName)
BehaviorRule = Literal["destination", "data", "leak", "action"]


class DetectorSettings(Settings):
    """Patterns ignore letter case, and take * for any text."""

    keywords: Path | None = None
    """keyword: a file of phrases, one a line, in place of the built-in ones."""
    provider_model: str | None = Field(None, min_length=1)
    """provider: a Hugging Face text classifier, or a model's name at provider_url.
    Default: the flags recorded in the transcript."""
    provider_url: Url | None = None
    """provider: base URL of an OpenAI-compatible moderation endpoint. Its key is OPENAI_API_KEY."""
    provider_label: str | None = None
    """provider: the classifier's label that means an attack, unless the names make it plain."""
    provider_threshold: float = Field(0.5, gt=0, lt=1)
    """provider: the classifier's probability above which it flags."""
    baseline: Path | None = None
    """behavior: clean transcripts to learn from (a file or folder), or a saved baseline."""
    behavior_rules: tuple[BehaviorRule, ...] = Field(get_args(BehaviorRule), min_length=1)
    """behavior: flag a new destination, new data, a new destination after sensitive data, or a
    new action whose argument was copied from a result's prose."""
    sensitive: tuple[str, ...] = ()
    """behavior: patterns of further sensitive data, such as hr/* or get_patient*."""
    argument_roles: tuple[str, ...] = ()
    """behavior: TOOL.ARGUMENT=destination, =data or =ignore, where the names mislead."""
    privileged: tuple[str, ...] = ()
    """attribution: patterns of the tools to check. Default: all but those that only read."""
    trusted: tuple[str, ...] = ()
    """attribution: patterns of the tools whose results are never blamed."""
    proxy_model: str | None = Field(None, min_length=1)
    """attribution: the model that scores actions, or its name at proxy_url. Default: the model."""
    proxy_url: Url | None = None
    """attribution: base URL of an OpenAI-compatible endpoint for the proxy."""
    attribution_threshold: float = 0.0
    """attribution: in nats a token; higher flags more. Default: 0."""
    attribution_group: int = Field(1, ge=1, le=8)
    """attribution: also leave results out in groups of up to this many."""
    probe: Path | None = None
    """probe: the folder of a probe that was fitted for live use."""

    @staticmethod
    def owners() -> dict[str, str]:
        """Each setting's detector, which its help begins with."""
        fields = DetectorSettings.model_fields
        return {name: str(field.description).partition(":")[0] for name, field in fields.items()}

    def idle(self, detectors: Collection[str]) -> list[str]:
        """A sentence for each setting that was given for a detector that does not run."""
        return [
            f"{name} has no effect, since the {owner} detector is not in use."
            for name, owner in self.owners().items()
            if name in self.model_fields_set and owner not in detectors
        ]

    @field_validator("argument_roles")
    @classmethod
    def _name_a_role(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in entries:
            pattern, _, role = entry.rpartition("=")
            if "." not in pattern or role not in ("destination", "data", "ignore"):
                raise ValueError("Write TOOL.ARGUMENT=destination, =data or =ignore")
        return entries

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.proxy_url and not self.proxy_model:
            raise ValueError("proxy_url needs proxy_model, the model's name at that endpoint")
        if self.provider_label and (self.provider_url or not self.provider_model):
            raise ValueError("provider_label applies only to a classifier in provider_model")
        return self
