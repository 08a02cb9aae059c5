"""Score modifications."""
