"""The first pass, which makes a graph of a model's nodes for the shapes that are asked for."""
