"""Decides what a turn did: the outcome rules, and the matching and scoring under them."""
