"""Coalition value functions. Games depend on models; estimators depend only on games."""
