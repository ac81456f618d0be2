"""Making graphs: the `Builder` that users call, on the `Emitter` that the compiler calls too."""
