"""Models with an encoder, and those whose own `generate` makes the prompt."""

RECIPES = {}
UNBUILT = {}
