"""Lists the keys with the highest scores, without storing the scores."""
