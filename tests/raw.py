"""A worker that speaks the protocol itself, with none of the client's checks."""

import fcntl
import mmap
import os
import socket

from kvd.v1 import kvd_pb2 as pb


def raw_model(name, **change):
    """Its blocks have 1 KiB."""
    group = {"layers": [0, 1], "kv_heads": 2, "head_dim": 8, "dtype": "float32"} | change
    return pb.Model(name=name, block_tokens=4, groups=[group])


class RawWorker:
    """It has eight pages. Given `fd`, it sends that in their place, and closes it."""

    def __init__(self, path, fd=None):
        self.fd_socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.fd_socket.connect(f"{path}.side")
        self.id = self.fd_socket.recv(64)[4:]
        if fd is None:
            fd = os.memfd_create("raw", os.MFD_ALLOW_SEALING)
            os.ftruncate(fd, 8192)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            self.memory = mmap.mmap(fd, 8192)
        socket.send_fds(self.fd_socket, [b"F"], [fd])
        os.close(fd)

    def attach_request(self, name, **change):
        tensor = {"shape": [8, 2, 2, 4, 2, 8], "strides": [1024, 512, 256, 64, 32, 4]}
        return pb.AttachRequest(
            attachment=self.id,
            model=raw_model(name),
            layout="BLKNHD",
            memories=[{"memfd": 0}],
            tensors=[tensor | {"dtype": "float32"} | change],
        )

    def transfer(self, stub, **fields):
        (reply,) = stub.Transfer(iter([pb.TransferRequest(attachment=self.id, **fields)]))
        return reply

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.fd_socket.close()
