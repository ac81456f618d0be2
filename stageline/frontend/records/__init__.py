"""What is remembered of a model as it is read or changed, so that export can write it back in its own form."""
