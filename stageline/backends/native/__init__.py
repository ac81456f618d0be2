"""The native backend: generated C, and BLAS."""
