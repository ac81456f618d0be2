"""A plan in the user's terms, and the forms in which it is shown."""
