"""The benchmarks behind scripts/bench and scripts/demo."""
