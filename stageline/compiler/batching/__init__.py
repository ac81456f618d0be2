"""How results depend on the way that examples are divided into batches."""
