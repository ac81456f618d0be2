"""Data loaders, and the ways in which they put batches together."""
