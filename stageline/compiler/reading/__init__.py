"""From a model as its author or exporter wrote it, to a graph."""
