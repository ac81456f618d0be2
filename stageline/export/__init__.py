"""Writing a trained model back as the user's own graph."""
