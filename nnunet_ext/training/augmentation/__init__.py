"""nnU-Net's augmentation in two halves: workers draw the parameters, the training device applies them."""
