"""Builders of the sections and blocks that the methods' `build_document` functions share."""
