"""Rows for test_gradients.py, a family of operators to a file."""

from gradient_cases import arrays, basic, images, rare, sequences

CASES = basic.CASES + arrays.CASES + images.CASES + rare.CASES + sequences.CASES
