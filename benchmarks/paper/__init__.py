"""Regenerates Figures 2 to 5 of Kingma and Welling (2014), arXiv:1312.6114."""
