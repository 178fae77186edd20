"""The benchmarks whose bias is generated."""
