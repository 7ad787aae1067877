"""Inference over z by Markov chains, and the score-function gradient."""
