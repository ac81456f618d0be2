"""Kernels as FX graphs of ATen calls, on the CPU or on a GPU."""
