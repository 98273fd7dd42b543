"""Each importer is a package with `read(path, options) -> Imported`. A file's quirks end there."""
