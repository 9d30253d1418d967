"""The accuracy experiments. Run `python -m benchmarks.evidence --help`."""
