"""What lets a program of Graphcore's time start as it is: its imports, its custom operators, and old names."""
