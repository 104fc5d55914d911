"""The built-in scenario suite: TOML data, and the states that it expands to."""
