"""A GPU's own kernels, in Triton: fused loops, attention and lookups."""
