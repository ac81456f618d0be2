"""Training over whole data sets: one trainer, of which `fit` and every command that trains are clients."""
