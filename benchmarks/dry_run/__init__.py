"""Runs torch's real CUDA build on a machine with no GPU, against a stand-in for the driver and its libraries."""
