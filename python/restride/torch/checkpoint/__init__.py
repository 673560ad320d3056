"""Loads and saves live models."""
