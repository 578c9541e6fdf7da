"""Decoder-only models that read audio."""

RECIPES = {}
UNBUILT = {}
