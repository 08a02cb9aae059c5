"""Kernels: which operand stays and which streams, with the prologue and the epilogue."""
