"""States to prompts with exact token spans, and generated text back to actions."""
