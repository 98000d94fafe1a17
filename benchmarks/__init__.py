"""Benchmarks of the product's own code, each against a peer measured in the same run."""
