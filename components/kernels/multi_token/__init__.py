"""Multi-token attention: causal rows are normalised, and the map of weights is convolved."""
