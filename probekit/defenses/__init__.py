"""Detectors and defenses that plug into the agent loop."""
