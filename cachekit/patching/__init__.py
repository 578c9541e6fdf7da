"""Everything that replaces or calls a private name of transformers."""
