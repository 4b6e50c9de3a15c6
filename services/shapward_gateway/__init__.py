"""The REST API, with a route module for each resource. User files are parsed only in sandbox processes."""
