"""The keys that Flower's connections need: a CA, the SuperLink's certificate, and node keys."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PrivateKey = ec.EllipticCurvePrivateKey

# The CA is in the roster's fingerprint, so a new one would need a new comparison.
_AUTHORITY_DAYS = 20 * 365
CERTIFICATE_DAYS = 365
_CURVE = ec.SECP384R1()


def new_key() -> PrivateKey:
    """Draw a key on the curve that Flower's node authentication uses."""
    return ec.generate_private_key(_CURVE)


def private_pem(key: PrivateKey) -> bytes:
    """Write a key as TLS libraries read it, with no passphrase."""
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())


def read_private_pem(text: bytes) -> PrivateKey:
    """Undo `private_pem`."""
    key = serialization.load_pem_private_key(text, None)
    assert isinstance(key, PrivateKey)
    return key


def private_openssh(key: PrivateKey) -> bytes:
    """Write a node's key as a SuperNode reads it."""
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())


def public_point(key: PrivateKey) -> str:
    """Write a node's public key for a card."""
    return key.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint).hex()


def read_point(text: str) -> ec.EllipticCurvePublicKey:
    """Undo `public_point`, or raise ValueError."""
    return ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, bytes.fromhex(text))


def new_authority(key: PrivateKey) -> str:
    """Return a CA's own certificate."""
    uses = dict.fromkeys(("key_cert_sign", "crl_sign"), True) | dict.fromkeys(
        (
            "digital_signature",
            "content_commitment",
            "key_encipherment",
            "data_encipherment",
            "key_agreement",
            "encipher_only",
            "decipher_only",
        ),
        False,
    )
    draft = _draft("Consortium CA", key, key, _AUTHORITY_DAYS)
    draft = draft.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return _signed(draft.add_extension(x509.KeyUsage(**uses), critical=True), key)


def issue(authority: PrivateKey, key: PrivateKey, host: str, days: float = CERTIFICATE_DAYS) -> str:
    """Return a certificate for the SuperLink at a host name or an IP address."""
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    draft = (
        _draft("SuperLink", key, authority, days)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return _signed(draft, authority)


def expiry(certificate: bytes) -> datetime:
    """Tell when a certificate ends, or raise ValueError if it is none."""
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def _draft(name: str, key: PrivateKey, issuer: PrivateKey, days: float) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    issuers_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .issuer_name(_name("Consortium CA"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # A site's clock may be behind.
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(issuers_id, critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _signed(draft: x509.CertificateBuilder, key: PrivateKey) -> str:
    return draft.sign(key, hashes.SHA384()).public_bytes(Encoding.PEM).decode()
