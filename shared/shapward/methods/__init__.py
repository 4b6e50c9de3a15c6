"""One package per method, with its public function and `prepare_computation`, which jobs also call."""
