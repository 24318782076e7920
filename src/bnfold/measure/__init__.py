"""Running models to compare them: generated inputs, verification and timing."""
