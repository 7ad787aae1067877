"""Estimates over rows. `driver` maps the work on one block over any input."""
