"""Prompts: tokens with their images, embeddings or encoder output, checked."""
