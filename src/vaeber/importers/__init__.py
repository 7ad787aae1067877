"""Models from other libraries. Each importer gives a graph."""
