"""Moves blocks without NIXL where that is faster: within a host, and in short runs over TCP.

The source connects to the reader, and sends the token of the reader's `Write`. Each batch follows
as a count and that many int64 rows of (source's address, reader's address, bytes), and a count of 0
ends them. The bytes follow their rows, unless the reader takes them from the source's memory, and
then it answers each batch with a byte. It answers the end too.

Only the reader's own threads write to its slots, so a fence need only wait for those.
"""
