"""BERT's relatives. Each is a config and a table of names, and its weights here are named as BERT's are."""
