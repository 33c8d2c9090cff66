"""Plans in the cache, so that a warm start traces and generates nothing."""
