"""Probes and text monitors, behind one protocol."""
