"""What the families of models share: their settings, their runs, and the ways in and out for their weights."""
