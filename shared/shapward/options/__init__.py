"""Option declarations shared by the Python API, the REST API and the CLI. Avoid slow imports here."""
