"""Values that every layer shares: types, specs, capabilities, errors and the cache."""
