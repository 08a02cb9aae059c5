"""`attnkit tune`: searches for the best implementation of a blueprint, on one target and for one shape."""
