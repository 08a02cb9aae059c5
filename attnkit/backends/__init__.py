"""Turns traced kernels into something that runs. Private to attnkit."""
