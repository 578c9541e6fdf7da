"""The decode step as a graph: compiled here, compiled in a child process, or captured and replayed."""
