"""Code shared by the gateway and the workers: the database, the file store, the queue and job state."""
