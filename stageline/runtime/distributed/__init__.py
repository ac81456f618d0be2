"""How workers and ranks find each other and exchange tensors."""
