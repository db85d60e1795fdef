"""What shapes KV among vLLM's weights, settings and request fields."""
