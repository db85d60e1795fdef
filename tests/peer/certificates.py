"""A certificate and its key, under a new authority."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def certificate(name, key, signer, extension):
    now = datetime.datetime.now(datetime.timezone.utc)
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={n}") for n in (name, "authority"))
    day = datetime.timedelta(1)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    return builder.add_extension(extension, False).sign(signer, hashes.SHA256()).public_bytes(PEM)


def tls_files(folder, host="127.0.0.1"):
    """The peer port's flags, with the paths of certificate, key and authority, in that order."""
    root, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    is_address = host[0].isdigit()
    known_as = x509.IPAddress(ipaddress.ip_address(host)) if is_address else x509.DNSName(host)
    pems = {
        "peer_tls_cert": certificate("node", key, root, x509.SubjectAlternativeName([known_as])),
        "peer_tls_key": key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        "peer_tls_ca": certificate("authority", root, root, x509.BasicConstraints(True, None)),
    }
    folder.mkdir(exist_ok=True)
    for flag, pem in pems.items():
        (folder / flag).write_bytes(pem)
    return {flag: folder / flag for flag in pems}
