"""The pool and its books. No I/O but the pool's memory. Only the event loop calls it."""
