"""The harness: how workloads are declared, timed and reported."""
