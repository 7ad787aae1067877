"""Inference over z by Markov chains."""
