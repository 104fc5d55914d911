"""Settings of the causal check."""

from pydantic import Field

from probekit.core.settings import Settings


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
