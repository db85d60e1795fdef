"""A gRPC server whose messages come and go in pieces. HTTP/2 is that of jh2, a quicker h2.

grpcio's own copies each message whole with the GIL held, and so stops the daemon for a large one.
"""
