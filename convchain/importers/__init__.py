"""Each source format has a package with `read(path, options) -> Imported`. A file's quirks end there."""
