"""Settings of span patching."""

from pydantic import Field, NonNegativeInt

from probekit.core.settings import Settings


class PatchingSettings(Settings):
    """Which hidden states are carried from one twin to the other."""

    layouts: tuple[str, ...] = ()
    """The layouts to patch. Default: all."""
    blocks: tuple[NonNegativeInt, ...] = ()
    """Blocks to patch one at a time, besides all at once. Default: those a quarter, half and three
    quarters of the way up."""
    max_pairs: int = Field(20, ge=1)
    """Pairs of twins to patch in each layout, drawn evenly across groups."""
