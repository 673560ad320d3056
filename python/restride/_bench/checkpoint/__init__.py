"""Checkpoints, live state and weight sync."""
