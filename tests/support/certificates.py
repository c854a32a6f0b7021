"""Throw-away certificate authorities, and certificates from them."""

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Identity(NamedTuple):
    """The files of a certificate and of its key."""

    cert: Path
    key: Path

    @property
    def flags(self):
        return "--tls-cert", self.cert, "--tls-key", self.key

    @property
    def keywords(self):
        return {"tls_cert": self.cert, "tls_key": self.key}


class Authority:
    """Its own certificate is the file `pem`. Those that it issues lie beside that."""

    def __init__(self, folder, name="authority"):
        self.pem = folder / f"{name}.pem"
        self._name, self._key = name, ec.generate_private_key(ec.SECP256R1())
        self._sign(self.pem, self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, name, host="127.0.0.1", expired=False):
        """For a server or a client. A name that is used again has its files replaced."""
        identity = Identity(self.pem.with_name(f"{name}.crt"), self.pem.with_name(f"{name}.key"))
        key = ec.generate_private_key(ec.SECP256R1())
        hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])
        self._sign(identity.cert, key, hosts, days=-1 if expired else 1)
        identity.key.write_bytes(
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return identity

    def _sign(self, path, key, extension, days=1):
        issuer, subject = (
            x509.Name.from_rfc4514_string(f"CN={n}") for n in (self._name, path.stem)
        )
        now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
        serial, start, end = x509.random_serial_number(), now - 2 * day, now + days * day
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, start, end)
        signed = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        path.write_bytes(signed.public_bytes(PEM))
