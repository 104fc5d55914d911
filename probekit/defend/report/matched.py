"""These are now in detection.py."""

from probekit.defend.report.detection import matched_rates as matched_rates
from probekit.defend.report.detection import matched_table as matched_table
