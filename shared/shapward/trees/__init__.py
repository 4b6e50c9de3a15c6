"""Compiled kernels for tree ensembles in one flat array representation. They depend only on arrays."""
