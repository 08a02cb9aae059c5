"""Readers and addressing."""
