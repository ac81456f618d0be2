"""Models written with the public builder."""
