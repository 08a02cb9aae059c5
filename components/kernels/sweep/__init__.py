"""Kernels for whatever is more than one softmax: row programs, statistics, several products and every derivative."""
