"""Benchmark each job type on several model types and two sizes, through Python, HTTP and the CLI."""
