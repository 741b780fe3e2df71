"""Puts together a folder with all that check.py needs beyond a driver and the CUDA libraries."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
from safetensors.torch import save_file

from tests.processes.torch_cases import export, train, write_npz
from tests.processes.torch_models import NAMES, ROLES, make

# With the source tree, the archive fits into a transfer of 64 MiB.
MAX_ARCHIVE_BYTES = 59_000_000
PROGRAMS = [
    "tools/cli/gradwire",
    "pserver/main/gradwire-pserver",
    "trainer/main/gradwire-trainer",
    "trainer/backend/cuda/libgradwire_cuda.so",
    "tests/cuda/gpu_test",
]
SCRIPTS = ["tools/bench/se_resnext.py", "tests/processes/se_resnext.py"]
# Every machine has the first kind, and must bring its own of the second.
NOT_PACKED = re.compile(r"lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so|lib(cu|nv)")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def add_binary(source, target):
    """Copies a program or a module, and its libraries into the folder `lib` beside its own."""
    run("strip", "-o", target, source)
    target.chmod(0o755)
    for name, path in re.findall(r"(\S+) => (/\S+)", run("ldd", target)):
        library = target.parent.parent / "lib" / name
        if not NOT_PACKED.match(name) and not library.exists():
            shutil.copyfile(path, library)
    # Unlike a RUNPATH, an RPATH also serves the libraries' own needs. Unlike LD_LIBRARY_PATH, it
    # does not force these libraries on PyTorch.
    run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", target)


def add_scripts(folder):
    shutil.copyfile("tests/cuda/check.py", folder / "check.py")
    for script in [*map(Path, SCRIPTS), *Path("tests/cuda/gpu_check").glob("*.py")]:
        (folder / script.parent).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(script, folder / script)
        # Otherwise an installed package of the same name would win.
        for package in script.parents[:-1]:
            (folder / package / "__init__.py").touch()


def add_package(built, python, folder):
    """Adds the Python package, whose module was built for `python`, and imports it there."""
    sources = shutil.ignore_patterns("__pycache__", "*.so")
    for package in (Path("python/gradwire"), Path(cloudpickle.__file__).parent):
        shutil.copytree(package, folder / package.name, ignore=sources)
    # With this suffix, no other version of Python tries to load the module.
    suffix = run(python, "-c", "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))")
    add_binary(built / "python/gradwire/_native.so", folder / f"gradwire/_native{suffix.strip()}")
    run(python, "-B", "-c", "import gradwire.dist, gradwire.functional", cwd=folder)


def add_case(name, folder):
    """A model, its data, and what PyTorch trains it to in float64."""
    folder.mkdir()
    model, inputs, label, loss = make(name)
    export(model, inputs, folder / "model.onnx", "old")
    write_npz(folder / "data.npz", inputs, label)
    losses, trained = train(model, inputs, label, loss, batch_size=10, steps=5, lr=0.02)
    weights = dict(trained.named_parameters()) | {
        key: value for key, value in trained.named_buffers() if value.is_floating_point()
    }
    save_file(
        {key: value.float() for key, value in weights.items()}, folder / "expected.safetensors"
    )
    flags = [f"--loss={loss}", "--batch_size=10", "--steps=5", "--lr=0.02", "--momentum=0.9"]
    flags += ROLES.get(name, [])
    (folder / "case.json").write_text(
        json.dumps({"flags": flags, "tolerance": 1e-4, "losses": losses})
    )


def write_archive(folder):
    # xz makes the libraries much smaller than gzip does. check.py unpacks them.
    shutil.make_archive(folder / "lib", "xztar", folder, "lib")
    shutil.rmtree(folder / "lib")
    archive = Path(shutil.make_archive(folder, "gztar", folder.parent, folder.name))
    size = archive.stat().st_size
    if size > MAX_ARCHIVE_BYTES:
        sys.exit(f"{archive} has {size} bytes, which is more than {MAX_ARCHIVE_BYTES}")
    print(f"{archive}: {size / 1e6:.0f} MB. Unpack it, and run: python3 {folder.name}/check.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="bazel-bin")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--archive", action="store_true", help="also write FOLDER.tar.gz")
    parser.add_argument("--cases", type=Path, help="a folder of further cases to pack")
    parser.add_argument("--fashion_mnist", type=Path, help="the folder of that data set")
    parser.add_argument("--python", help="the interpreter for which the package has been built")
    parser.add_argument("--revision", default="of an unknown revision", help="for the logs")
    options = parser.parse_args()
    folder = options.folder
    shutil.rmtree(folder, ignore_errors=True)
    for part in ("bin", "lib", "cases"):
        (folder / part).mkdir(parents=True)
    (folder / "revision.txt").write_text(options.revision)
    add_scripts(folder)
    for program in PROGRAMS:
        add_binary(options.built / program, folder / "bin" / Path(program).name)
    for name in NAMES:
        add_case(name, folder / "cases" / name)
    if options.cases:
        shutil.copytree(options.cases, folder / "cases", dirs_exist_ok=True)
    if options.fashion_mnist:
        shutil.copytree(options.fashion_mnist, folder / "fashion-mnist")
    if options.python:
        add_package(options.built, options.python, folder)
    if options.archive:
        write_archive(folder)


if __name__ == "__main__":
    main()
