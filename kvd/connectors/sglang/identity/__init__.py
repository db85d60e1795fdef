"""Names an SGLang engine's model and its requests' blocks."""
