"""Batch orders."""
