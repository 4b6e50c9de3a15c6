"""Names of the files in a results directory that several packages read."""

SUMMARY_FILE = "result.json"

MODEL_FILE = "model.json"
