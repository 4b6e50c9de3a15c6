"""The Celery worker that runs job steps, and the supervisor that restarts failed processes."""
