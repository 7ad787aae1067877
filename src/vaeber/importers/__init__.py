"""Models from other libraries.

An importer lists the nodes on the path from an input to each output, and `assembly` joins them.
"""
