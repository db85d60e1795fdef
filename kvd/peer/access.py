"""Who this node talks to, and how it proves itself: the peer settings, checked."""

import ssl
from pathlib import Path

import grpc

from kvd.errors import InvalidRequest
from kvd.peer.addresses import Address, AllowList, resolve
from kvd.peer.settings import MAX_TIMEOUT, MIN_TIMEOUT, PeerSettings

# The settings that `Access.adopt` takes over.
RELOADABLE = (
    "peer_allow",
    "peer_trusted_network",
    "peer_tls_cert",
    "peer_tls_key",
    "peer_tls_ca",
    "peer_tls_name",
)


class Access:
    """This node's addresses, allow-list and TLS credentials.

    Raises InvalidRequest for settings that cannot work, or that would expose the cache.
    """

    def __init__(self, settings: PeerSettings) -> None:
        self.allowed = AllowList(settings.peer_allow)
        self.listen, self.advertised = _addresses(settings)
        self.tls_name = settings.peer_tls_name
        self.files = (settings.peer_tls_ca, settings.peer_tls_key, settings.peer_tls_cert)
        self.tls = any(self.files) or bool(self.tls_name)
        if self.tls:
            self.pems = self._read_files()
        elif not settings.peer_trusted_network and not (
            self.allowed.only_loopback and (not self.listen or self.listen.host.is_loopback)
        ):
            raise InvalidRequest(
                "peer_listen or peer_allow reaches beyond loopback without TLS, and KV is as "
                "private as the prompt; set peer_tls_cert, peer_tls_key and peer_tls_ca, or "
                "peer_trusted_network if only your nodes can reach this network"
            )
        if not MIN_TIMEOUT <= settings.peer_timeout <= MAX_TIMEOUT:
            raise InvalidRequest(
                f"peer_timeout is {settings.peer_timeout}; "
                f"give seconds from {MIN_TIMEOUT} to {MAX_TIMEOUT:.0f}"
            )
        if settings.peer_max_pulls < 1:
            raise InvalidRequest(f"peer_max_pulls is {settings.peer_max_pulls}; give 1 or more")

    def adopt(self, other: "Access") -> None:
        """Take another's allow-list and certificates. Both must have TLS, or neither."""
        self.allowed, self.tls_name, self.files = other.allowed, other.tls_name, other.files
        if self.tls:
            self.pems = other.pems

    def client_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*self._current())

    def server_credentials(self) -> grpc.ServerCredentials:
        def configuration() -> grpc.ServerCertificateConfiguration:
            authority, key, certificate = self._current()
            return grpc.ssl_server_certificate_configuration([(key, certificate)], authority)

        return grpc.dynamic_ssl_server_credentials(
            configuration(), configuration, require_client_authentication=True
        )

    def _current(self) -> list[bytes]:
        """The PEM files as they are now, so that renewing them needs no restart."""
        try:
            if [Path(name).read_bytes() for name in self.files] != self.pems:
                self.pems = self._read_files()
        except (OSError, InvalidRequest):
            pass  # they are being replaced one by one
        return self.pems

    def _read_files(self) -> list[bytes]:
        if not all(self.files):
            raise InvalidRequest("mutual TLS needs peer_tls_cert, peer_tls_key and peer_tls_ca")
        authority, key, certificate = self.files
        try:
            pems = [Path(name).read_bytes() for name in self.files]
            # gRPC would say only that it cannot bind the port.
            context = ssl.create_default_context(cafile=authority)
            context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise InvalidRequest(
                f"the TLS files {certificate}, {key} and {authority} cannot be used ({error}); "
                "give a PEM certificate, its unencrypted key, and the authority's certificate"
            ) from None
        return pems


def _addresses(settings: PeerSettings) -> tuple[Address | None, Address | None]:
    """Where this node listens, and where others reach it."""
    if not settings.peer_listen:
        if settings.peer_advertise:
            raise InvalidRequest("peer_advertise is set without a peer port; set peer_listen too")
        return None, None
    listen = advertised = resolve("peer_listen", settings.peer_listen)
    if settings.peer_advertise:
        advertised = resolve("peer_advertise", settings.peer_advertise)
    if advertised.host.is_unspecified:
        raise InvalidRequest(
            f"other nodes cannot dial {advertised}; set peer_listen, or else peer_advertise, to "
            "this node's own address, with TLS or peer_trusted_network if it is not loopback"
        )
    return listen, advertised
