"""Trains every fold that is not finished, here or under Slurm."""
