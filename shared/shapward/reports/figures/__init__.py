"""Plotting functions. Each draws into a `FigureLayout` or a `Panel`, independently of result classes."""
