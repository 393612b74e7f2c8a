"""The certificate authority that one sandbox trusts, so that egress can speak TLS for its secrets' hosts.

Its key is never written to disk, never enters the sandbox, and ends with it.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dshgate.policy.hosts import Host

LIFETIME = timedelta(days=7)
CLOCK_SLACK = timedelta(hours=1)
SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


@dataclass(frozen=True, slots=True)
class Authority:
    """Both in PEM."""

    certificate: str
    key: str = field(repr=False)

    @classmethod
    def create(cls) -> "Authority":
        key = ec.generate_private_key(ec.SECP256R1())
        name = _name("dshgate sandbox authority")
        certificate = (
            _draft(key, name, name, datetime.now(UTC) + LIFETIME)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(SIGNS_CERTIFICATES, critical=True)
            .sign(key, hashes.SHA256())
        )
        return cls(certificate.public_bytes(serialization.Encoding.PEM).decode(), _pem(key).decode())

    def issue(self, host: Host) -> bytes:
        """A server's certificate and key, in PEM."""
        own = x509.load_pem_x509_certificate(self.certificate.encode())
        own_key = serialization.load_pem_private_key(self.key.encode(), None)
        assert isinstance(own_key, ec.EllipticCurvePrivateKey)
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(own_key.public_key())
        certificate = (
            _draft(key, _name("dshgate egress"), own.subject, own.not_valid_after_utc)
            .add_extension(x509.SubjectAlternativeName([subject]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(signer, critical=False)
            .sign(own_key, hashes.SHA256())
        )
        return certificate.public_bytes(serialization.Encoding.PEM) + _pem(key)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _draft(
    key: ec.EllipticCurvePrivateKey, subject: x509.Name, issuer: x509.Name, until: datetime
) -> x509.CertificateBuilder:
    public, since = key.public_key(), datetime.now(UTC) - CLOCK_SLACK
    draft = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), since, until)
    return draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(pem, pkcs8, serialization.NoEncryption())
