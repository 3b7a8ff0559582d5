"""Everything that differs between nnU-Net releases, and every use of a private nnU-Net name."""
