"""The tool-using loop, its mock world, and the points at which a defense guards it."""
