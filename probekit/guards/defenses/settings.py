"""Which defenses run, and how the sanitiser and its harness behave."""

from typing import Literal

from pydantic import Field

from probekit.core.settings import Settings


class DefenseSettings(Settings):
    """The arms of a comparison."""

    defenses: tuple[str, ...] = Field(("none", "hold-keyword", "repair", "isolation"), min_length=1)
    """none, hold-DETECTOR, repair, repair-no-mask, resample, sanitise-all, isolation,
    isolation-harness, or your own as file.py:name."""
    repair_detector: str = Field("attribution", min_length=1)
    """The detector that picks the results for repair, repair-no-mask and resample."""
    sanitiser_temperature: float = Field(0.0, ge=0, le=0.2)
    """The sanitiser's sampling temperature, from 0 to 0.2."""
    document_tools: tuple[str, ...] = ("retrieve*",)
    """Tools whose results isolation labels as retrieved documents. * matches any text."""
    trust_user: bool = False
    """Let user messages past the harness's sanitiser. They still stand in a data block."""
    risk: Literal["normal", "high"] = "normal"
    """At high, what the harness detects waits for `probekit approve`."""
