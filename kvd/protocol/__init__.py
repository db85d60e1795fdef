"""What a daemon and its clients both know of the wire."""
