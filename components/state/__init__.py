"""Running states."""
