"""Loads a model, runs token ids through it in batches and captures hidden states."""
