"""PopART's optimizers and loss scaling."""
