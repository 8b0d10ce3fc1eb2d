"""vLLM replicas under load, for the vLLM benchmark and the replica soak test."""
