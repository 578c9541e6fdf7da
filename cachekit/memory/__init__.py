"""The tensors: pages of keys and values, and the state that is not paged."""
