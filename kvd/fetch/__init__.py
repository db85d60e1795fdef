"""Pulls: brings blocks into the pool from sources that it cannot tell apart.

`source` is the interface. `pull` waits for the sources' offers and finds the prefix that is to be
had, `selection` chooses the pieces, and `fetcher` reserves slots, has them filled, and commits.
A local source holds more than the pool: `room` bounds its pulls, and `staging` serves other nodes.
"""
