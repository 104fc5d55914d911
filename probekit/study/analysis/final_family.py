"""`scores_along`, at the path from which `Run` still imports it."""

from probekit.study.analysis.final import scores_along

__all__ = ["scores_along"]
