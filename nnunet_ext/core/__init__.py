"""What every part needs: errors, files, locks, progress, the device, and nnU-Net's private calls."""
