"""What a job leaves: the tuned folder, its report, and tables of predictions."""
