"""transformers' continuous batching, served by a `Batcher`."""
