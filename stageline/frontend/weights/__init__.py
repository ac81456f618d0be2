"""Which stored tensors are a model's parameters, and undoing what exporters do to them."""
