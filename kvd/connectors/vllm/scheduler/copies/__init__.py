"""Plans loads, saves and checks, and holds the pages that they touch."""
