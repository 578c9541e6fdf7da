"""The tensors that a cache holds, and how they grow, wrap and are copied."""
