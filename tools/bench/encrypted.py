"""Runs a command with certificates in its environment, so that a job it starts uses TLS."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

NEW = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]


def certify(folder: Path, name: str, *flags: str) -> tuple[str, str]:
    """Returns the paths of a new certificate and of its key."""
    certificate, key = str(folder / f"{name}.crt"), str(folder / f"{name}.key")
    files = ["-subj", f"/CN={name}", "-out", certificate, "-keyout", key]
    subprocess.run([*NEW, *files, *flags], check=True, capture_output=True)
    return certificate, key


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        authority, signer = certify(Path(folder), "authority")
        extensions = ["subjectAltName=DNS:gradwire", "basicConstraints=CA:FALSE"]
        flags = ["-CA", authority, "-CAkey", signer, *(f"-addext={each}" for each in extensions)]
        certificate, key = certify(Path(folder), "job", *flags)
        os.environ.update(
            GRADWIRE_TLS_CA=authority, GRADWIRE_TLS_CERT=certificate, GRADWIRE_TLS_KEY=key
        )
        return subprocess.run(sys.argv[1:], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
