"""Batch norms for training whose running statistics are right from the first steps."""
