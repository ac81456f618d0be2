"""Opens a model as its author or exporter wrote it, and attaches a loss or adapters to it."""
