"""Gradients, losses and optimizers as graphs, and the ways to make training fit."""
