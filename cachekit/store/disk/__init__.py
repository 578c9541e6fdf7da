"""Prefixes in a folder, for later and concurrent processes. docs/file-format.md describes the layout."""
