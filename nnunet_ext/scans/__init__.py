"""Scans with their geometry: finding, reading, turning and writing them."""
