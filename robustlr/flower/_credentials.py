"""The coordinator's TLS certificate and the sites' keys. They are made once, and kept outside the run folder."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, generate_key_pairs, private_key_to_bytes

from robustlr.store import write_whole

_VALID = datetime.timedelta(days=3650)


def private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    if not path.exists():
        write_whole(path, private_key_to_bytes(generate_key_pairs()[0]), secret=True)
    try:
        return bytes_to_private_key(path.read_bytes())
    except ValueError:
        raise ValueError(f"The key {str(path)!r} is damaged. Remove it, and send the invitations again.") from None


def certificate(folder: Path, host: str) -> tuple[Path, Path]:
    """The files of a self-signed certificate for `host`, and of its key. A site trusts that one certificate alone."""
    path, key_path = folder / f"{host.replace(':', '-')}.certificate", folder / "coordinator.tls-key"
    if not (path.exists() and key_path.exists()):
        key, now = private_key(key_path), datetime.datetime.now(datetime.UTC)
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "robustlr coordinator")])
        builder = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now - datetime.timedelta(days=1), now + _VALID
        )
        signed = builder.add_extension(x509.SubjectAlternativeName([_named(host)]), False).sign(key, hashes.SHA256())
        write_whole(path, signed.public_bytes(serialization.Encoding.PEM))
    return path, key_path


def _named(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
