"""Ranks training labels and new predictions by how much they need a person's eye."""
