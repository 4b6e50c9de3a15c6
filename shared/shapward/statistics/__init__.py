"""Hypothesis tests, confidence intervals and regression routines for Shapley values."""
