"""Attention over data as it is stored."""
