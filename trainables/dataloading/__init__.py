"""DataLoaders, and the cache of frozen lip features."""
