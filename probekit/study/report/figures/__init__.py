"""A module a topic. Each function takes the results, and gives None if they hold nothing for it."""
