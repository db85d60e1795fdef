"""Benchmarks of the SGLang connector, with the real engine."""
