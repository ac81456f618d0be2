"""Running plans: the session, its workers, and what goes in and out."""
