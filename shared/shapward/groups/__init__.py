"""Feature grouping: each group of features is one player of the Shapley game."""
