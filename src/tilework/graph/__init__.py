"""The graph, the functions that build it and the passes that rewrite it."""
