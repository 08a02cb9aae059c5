"""Benchmarks that set attnkit beside its peers, in one run on one machine."""
