"""What a model is: a graph of ops, its prior and its likelihood, and its file. Backends run it."""
