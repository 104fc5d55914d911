"""The summary's types, at the path from which other packages still import them."""

from probekit.study.analysis.summary_types import KneeSummary, LayoutSummary, Summary

__all__ = ["KneeSummary", "LayoutSummary", "Summary"]
