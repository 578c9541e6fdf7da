"""The cache and its layers: the code that speaks transformers' layer protocol."""
