"""The store's tables, and the compiled code that works on them."""
