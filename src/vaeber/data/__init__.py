"""Checks of arguments, rows from any container or file, and safe writes."""
