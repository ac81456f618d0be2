"""What the families' training runs share: their settings, their folder, and the task that they give the trainer."""
