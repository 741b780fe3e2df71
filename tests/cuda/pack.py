"""Puts together a folder with all that check.py needs beyond a driver and the CUDA libraries."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from safetensors.torch import save_file

from tests.processes.torch_cases import export, train, write_npz
from tests.processes.torch_models import NAMES, make

MAX_ARCHIVE_BYTES = 60_000_000
PROGRAMS = [
    "tools/cli/gradwire",
    "pserver/main/gradwire-pserver",
    "trainer/main/gradwire-trainer",
    "trainer/backend/cuda/libgradwire_cuda.so",
    "tests/cuda/gpu_test",
]
# Every machine has the first kind, and must bring its own of the second.
NOT_PACKED = re.compile(r"lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so|lib(cu|nv)")


def add_programs(built, folder):
    for program in PROGRAMS:
        copy = folder / "bin" / Path(program).name
        shutil.copyfile(built / program, copy)
        copy.chmod(0o755)
        subprocess.run(["strip", copy], check=True)
        linked = subprocess.run(["ldd", copy], check=True, capture_output=True, text=True).stdout
        for name, path in re.findall(r"(\S+) => (/\S+)", linked):
            if not NOT_PACKED.match(name):
                shutil.copyfile(path, folder / "lib" / name)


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
    flags += ["--freeze=mean"] if name == "images" else []
    (folder / "case.json").write_text(
        json.dumps({"flags": flags, "tolerance": 1e-4, "losses": losses})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="bazel-bin")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--archive", action="store_true", help="also write FOLDER.tar.gz")
    parser.add_argument("--cases", type=Path, help="a folder of further cases to pack")
    options = parser.parse_args()
    folder = options.folder
    shutil.rmtree(folder, ignore_errors=True)
    for part in ("bin", "lib", "cases", "tools/bench", "tests/processes"):
        (folder / part).mkdir(parents=True)
    add_programs(options.built, folder)
    for name in NAMES:
        add_case(name, folder / "cases" / name)
    for file in options.cases.glob("*/*") if options.cases else []:
        (folder / "cases" / file.parent.name).mkdir(exist_ok=True)
        shutil.copyfile(file, folder / "cases" / file.parent.name / file.name)
    shutil.copyfile("tests/cuda/check.py", folder / "check.py")
    for script in ("tools/bench/se_resnext.py", "tests/processes/se_resnext.py"):
        shutil.copyfile(script, folder / script)
    # Otherwise an installed package of the same name would win.
    for package in ("tools", "tools/bench", "tests", "tests/processes"):
        (folder / package / "__init__.py").touch()
    if options.archive:
        archive = Path(shutil.make_archive(folder, "gztar", folder.parent, folder.name))
        size = archive.stat().st_size
        if size > MAX_ARCHIVE_BYTES:
            sys.exit(f"{archive} has {size} bytes, which is more than {MAX_ARCHIVE_BYTES}")
        print(f"{archive}: {size / 1e6:.0f} MB. Unpack it, and run: python3 {folder.name}/check.py")


if __name__ == "__main__":
    main()
