"""Kernels for use without Python: the manifest format, and the C++ launcher that reads it."""
