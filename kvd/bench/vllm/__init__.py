"""Benchmarks of the vLLM connector: `python -m kvd.bench.vllm`."""
