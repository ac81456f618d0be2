"""What a job is given: the model with the files beside it, and the rows of its data."""
