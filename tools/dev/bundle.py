"""Copies the programs, with the libraries that they load, into a folder that works anywhere.

Usage: bundle.py BAZEL_BIN FOLDER
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

PROGRAMS = ["tools/cli/gradwire", "pserver/main/gradwire-pserver", "trainer/main/gradwire-trainer"]
PLUGIN = "trainer/backend/cuda/libgradwire_cuda.so"
RUNTIMES = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s))\.so")


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def libraries_of(file: Path) -> dict[str, Path]:
    """All that it loads, apart from the C and C++ runtimes."""
    found = re.findall(r"(\S+) => (/\S+)", run("ldd", file))
    return {name: Path(path) for name, path in found if not RUNTIMES.match(name)}


def private_name(name: str) -> str:
    """A process that has loaded another library of the usual name would use that one instead."""
    return name.replace(".so", "-gradwire.so", 1)


def install(source: Path, target: Path, search_path: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755)
    renames = [
        word
        for name in run("patchelf", "--print-needed", target).split()
        if not RUNTIMES.match(name)
        for word in ("--replace-needed", name, private_name(name))
    ]
    if renames:
        run("patchelf", *renames, target)
    run("patchelf", "--set-rpath", search_path, target)


def add_licences(libraries: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    owners = run("dpkg-query", "--search", *(f"*/{path.resolve().name}" for path in libraries))
    for package in {line.split(":")[0] for line in owners.splitlines()}:
        shutil.copyfile(f"/usr/share/doc/{package}/copyright", folder / package)


def bundle(bazel_bin: Path, folder: Path, module: Path | None = None) -> None:
    """Fills `bin`, `lib` and `licences`. A Python `module` goes beside the folder."""
    files = {bazel_bin / path: folder / "bin" / Path(path).name for path in PROGRAMS}
    for source, target in files.items():
        install(source, target, "$ORIGIN/../lib")
    if module:
        install(module, folder.parent / module.name, f"$ORIGIN/{folder.name}/lib")
    # It finds NVIDIA's libraries where they are, and only if there is a GPU.
    if (bazel_bin / PLUGIN).exists():
        shutil.copyfile(bazel_bin / PLUGIN, folder / "bin" / Path(PLUGIN).name)
    libraries = {
        name: path
        for file in [*files, *filter(None, [module])]
        for name, path in libraries_of(file).items()
    }
    for name, path in libraries.items():
        target = folder / "lib" / private_name(name)
        install(path, target, "$ORIGIN")
        run("patchelf", "--set-soname", target.name, target)
    add_licences(list(libraries.values()), folder / "licences")


if __name__ == "__main__":
    bundle(Path(sys.argv[1]), Path(sys.argv[2]))
