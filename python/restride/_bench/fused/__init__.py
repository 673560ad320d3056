"""Fused functions and compiled models."""
