"""The causal checks, which put a finished run's model back to work: steering and patching."""

MODEL_FLAGS = ("model", "trust_remote_code", "chat_template", "device")
"""The capture settings that both take again. A run folder may not name code to run."""
