"""`comparison.compare` takes runs of texts too."""

from probekit.study.report.comparison import compare

compare_texts = compare
