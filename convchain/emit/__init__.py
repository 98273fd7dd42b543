"""Each emitter is a package with `write(graph, metadata, path, ...)`. None knows where a graph came from."""
