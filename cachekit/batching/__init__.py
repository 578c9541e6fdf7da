"""Continuous batching: requests that join and leave between steps, each with its own options."""
