"""From a graph to each device's kernels, instructions and memory, and the time that they take."""
