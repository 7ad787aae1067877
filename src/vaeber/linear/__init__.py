"""The linear Gaussian model of morie, and the normal numbers behind it."""
