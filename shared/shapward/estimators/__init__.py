"""Estimators of Shapley values and their standard errors from coalition values."""
