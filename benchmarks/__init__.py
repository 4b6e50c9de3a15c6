"""Benchmarks that time each task and its baseline or lower bound in the same run (`make bench`)."""
