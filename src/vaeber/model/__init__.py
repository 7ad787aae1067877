"""Neural models: evaluation, import, storage and comparison."""
