"""The mathematics of batch-norm statistics, in NumPy: moments, averaging schedules, recalibration and health."""
