"""As much of Horovod as programs use beside PopDist, over the same ranks."""
