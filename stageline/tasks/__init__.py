"""Whole jobs on a published model: tuning it for a task on tables or images, predicting, and generating text."""
