"""`./dev` checks the libraries' versions before it installs anything. apt and dpkg are mocks."""

import os
import subprocess
from pathlib import Path

import pytest

SETUP = Path.cwd() / "tools/dev/setup.sh"
MOCKS = {
    "version": 'grep "^$1 " versions | cut -d" " -f2 | grep . || echo 99999999',
    "dpkg-query": """
        test -e installed || exit 1
        if [[ $2 == *Status* ]]; then echo installed; else version "$3"; fi""",
    "apt-cache": 'echo "$2:"; echo "  Installed: (none)"; echo "  Candidate: $(version "$2")"',
    "apt-get": 'echo "$*" >>calls',
    "sudo": '"$@"',
    "bazelisk": "",
}


def require_build(folder: Path, versions: str) -> tuple[int, str, bool]:
    """Returns the exit status, the errors, and whether any package was installed."""
    for name, body in MOCKS.items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    for name, text in [(".bazelversion", "7"), ("versions", versions), ("calls", "")]:
        (folder / name).write_text(text)
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", 'source "$0"; require build', SETUP],
        cwd=folder,
        env={"PATH": f"{folder}:{os.environ['PATH']}", "HOME": str(folder)},
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stderr, "install" in (folder / "calls").read_text()


@pytest.mark.parametrize("present", [False, True])
def test_ubuntu_22_04_is_refused(tmp_path: Path, present: bool) -> None:
    if present:
        (tmp_path / "installed").touch()
    versions = "g++ 4:11.2.0-1ubuntu1\nlibgrpc++-dev 1.30.2-3build6\nlibprotobuf-dev 3.12.4-1\n"
    status, errors, installed = require_build(tmp_path, versions)
    assert (status, installed) == (1, False)
    assert "libgrpc++-dev 1.51 or later, and this system has 1.30.2-3build6" in errors
    assert all(text in errors for text in ["g++ 12", "libprotobuf-dev 3.21", "Ubuntu 24.04"])


def test_a_library_that_the_system_lacks_is_named(tmp_path: Path) -> None:
    status, errors, installed = require_build(tmp_path, "libhwy-dev (none)\n")
    assert (status, installed) == (1, False)
    assert "libhwy-dev 1.0 or later, and this system has none" in errors


def test_debian_12s_versions_are_installed(tmp_path: Path) -> None:
    versions = "g++ 4:12.2.0-3\nlibgrpc++-dev 1.51.1-3+b1\nlibabsl-dev 20220623.1-1+deb12u2\n"
    status, errors, installed = require_build(tmp_path, versions)
    assert (status, installed) == (0, True), errors
