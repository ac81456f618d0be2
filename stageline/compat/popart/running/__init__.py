"""The parts of a session: from a model and its options to a run, and its anchors."""
