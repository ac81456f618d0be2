"""A wrapped model at work: its session, and the weights, buffers and optimizer state that it shares with PyTorch."""
