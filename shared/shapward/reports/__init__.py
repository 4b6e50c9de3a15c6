"""Reports for non-technical readers: one document model, rendered as HTML and as PDF.

Building a document is fast and imports no plotting library. Figures are drawn lazily, during rendering.
"""
