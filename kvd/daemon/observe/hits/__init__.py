"""Answers "why no hits?": what models are, which nearly match, and what became of tokens."""
