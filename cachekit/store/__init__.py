"""Keeps sequences for later: in memory by their prefixes, and in files."""
