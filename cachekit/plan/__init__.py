"""Config and generation config in, `CachePlan` out. Nothing here allocates a cache."""
