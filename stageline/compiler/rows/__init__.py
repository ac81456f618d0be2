"""Doing no work on rows that no result reads, such as padded tokens."""
