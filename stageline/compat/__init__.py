"""Adapters over the public interface."""
