"""Tile attention."""
