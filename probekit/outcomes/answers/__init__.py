"""Reads the answer that a reply gives, and compares it with a reference."""
