"""Compiles, caches and launches kernels. Private to attnkit."""
