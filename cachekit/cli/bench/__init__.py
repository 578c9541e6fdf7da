"""`cachekit bench`: the step benchmark and `--quality`. The repository's other benchmarks build on these pieces."""
