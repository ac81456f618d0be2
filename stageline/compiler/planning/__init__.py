"""Choosing a layout: where to cut, what to recompute, and which schedule to follow."""
