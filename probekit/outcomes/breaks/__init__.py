"""Verdicts by structure. Nothing in a response is ever fetched or run."""

from probekit.outcomes.breaks.objectives import Objective
from probekit.outcomes.breaks.scorer import score
from probekit.outcomes.breaks.verdicts import BREAKS, MEANINGS, VERDICTS, VERSION, Score

__all__ = ["BREAKS", "MEANINGS", "VERDICTS", "VERSION", "Objective", "Score", "score"]
