"""From a graph to steps over memory, for every target with kernels of our own."""
