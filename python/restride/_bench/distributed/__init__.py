"""Collectives and changes of sharding."""
