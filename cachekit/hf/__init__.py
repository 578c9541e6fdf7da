"""The cache as transformers sees it: its layers, the hooks, and what is known of its contents."""
