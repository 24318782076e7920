"""Batch norms for training whose running statistics are right from the first steps. Import the one for your framework."""
