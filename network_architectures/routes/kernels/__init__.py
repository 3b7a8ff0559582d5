"""Triton kernels for the operators that cuDNN and Inductor are slow at. Importing one needs Triton."""
