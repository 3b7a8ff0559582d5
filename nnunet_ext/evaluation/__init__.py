"""Scores predictions, and compares models."""
