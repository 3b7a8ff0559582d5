"""Dice against training time, on any dataset that nnU-Net has preprocessed."""
