"""Vision models that take images as a run of flattened patches."""

RECIPES = {}
UNBUILT = {}
