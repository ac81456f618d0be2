"""Rewriting a graph into fewer and more regular operators."""
