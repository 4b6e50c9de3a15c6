"""The base class of method results, and their serialization."""
