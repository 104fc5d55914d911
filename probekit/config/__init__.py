"""Validated settings: one schema gives the flags, the checks and the saved experiment."""
