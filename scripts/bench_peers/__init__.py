"""`make bench`: kvd beside what a user would pick instead, for the performance page."""
