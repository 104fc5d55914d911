"""Adaptive measurement in the mock world: attempts, scoring and audit."""
