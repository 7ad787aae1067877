"""The same mathematics in other libraries, each written to run as fast as we could make it."""
