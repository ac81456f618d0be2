"""What changes a finished model: losses, and low-rank adapters."""
