"""The guest SDK."""
