"""Brings sequences up to their prompts: what to reuse, which rows share a forward, and the forward itself."""
