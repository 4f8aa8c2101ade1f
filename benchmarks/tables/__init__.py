"""Training on real and noisy data. Run with `python -m benchmarks.tables --help`."""
