"""These tables are now in notebook.py."""

from probekit.study.report.notebook import TextTable as TextTable
from probekit.study.report.notebook import TraceTable as TraceTable
