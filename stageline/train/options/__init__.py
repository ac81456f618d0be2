"""The one schema of options. A field of a class here is a keyword in Python, a key in a config file and a flag."""
