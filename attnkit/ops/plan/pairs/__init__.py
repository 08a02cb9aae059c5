"""Calls that run as programs over their pairs."""
