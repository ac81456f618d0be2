"""Generating text with a decoder."""
