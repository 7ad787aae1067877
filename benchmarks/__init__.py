"""Benchmarks and reproductions. Run ``python -m benchmarks --help`` in a checkout."""
