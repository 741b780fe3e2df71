"""Makes certificates with openssl."""

import subprocess

NEW = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split()  # noqa: SIM905


class Authority:
    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self.certificate, self._key = self._make(name)

    def _make(self, name, *flags):
        certificate, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        files = ["-subj", f"/CN={name}", "-out", certificate, "-keyout", key]
        subprocess.run([*NEW, *files, *flags], check=True, capture_output=True)
        return certificate, key

    def issue(self, subject="DNS:gradwire", uses="serverAuth,clientAuth"):
        """Returns the flags of a process that has a certificate for the subject."""
        name = f"{self.name}-{subject.replace(':', '-')}"
        signer = ["-CA", self.certificate, "-CAkey", self._key]
        extensions = [
            "-addext",
            f"subjectAltName={subject}",
            "-addext",
            "basicConstraints=CA:FALSE",
            "-addext",
            f"extendedKeyUsage={uses}",
        ]
        certificate, key = self._make(name, *signer, *extensions)
        return [f"--tls_ca={self.certificate}", f"--tls_cert={certificate}", f"--tls_key={key}"]


def paths_of(flags):
    return [flag.partition("=")[2] for flag in flags]
