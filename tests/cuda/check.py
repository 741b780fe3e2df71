"""Checks the CUDA back end on a GPU, and prints one verdict.

It runs in the folder that pack.py makes, and needs only Python. With PyTorch, the benchmarks run
beside it.
"""

import argparse
import array
import importlib.util
import json
import os
import shlex
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PATIENCE = 300
# Pservers and trainers. The first is one process.
CLUSTERS = [(0, 1), (1, 2), (3, 2), (2, 4)]


class Failure(Exception):
    pass


def library_path():
    """Ours, the user's, then CUDA's, where PyTorch's packages and the toolkit put them."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else []
    from_pip = [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    folders = [HERE / "lib", os.environ.get("LD_LIBRARY_PATH"), *from_pip, "/usr/local/cuda/lib64"]
    return os.pathsep.join(str(folder) for folder in folders if folder)


def read_tensors(path):
    blob = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", blob)[0]
    return {
        name: array.array("f", blob[start:][slice(*entry["data_offsets"])])
        for name, entry in json.loads(blob[8:start]).items()
        if entry.get("dtype") == "F32"
    }


def expect_close(what, actual, expected, tolerance):
    if len(actual) != len(expected):
        raise Failure(f"{what} has {len(actual)} values, not {len(expected)}")
    for i, value in enumerate(actual):
        if not abs(value - expected[i]) <= tolerance:
            raise Failure(f"{what}[{i}] is {value:.7g}, not {expected[i]:.7g}")


class Check:
    def __init__(self, options, scratch):
        self.options, self.scratch = options, scratch
        self.variables = {
            "LD_LIBRARY_PATH": library_path(),
            "GRADWIRE_TEST_PLUGIN": str(options.plugin),
        }
        self.on_gpu = ["--device=cuda", f"--cuda_plugin={options.plugin}"]

    def run(self, program, *arguments):
        done = subprocess.run(
            [HERE / "bin" / program, *arguments],
            cwd=self.scratch,
            env={**os.environ, **self.variables},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        if done.returncode != 0:
            raise Failure((done.stdout[-1500:] + done.stderr[-1500:]).strip())
        return done.stdout

    def gradwire(self, command, cluster, *flags):
        shape = [f"--pservers={cluster[0]}", f"--trainers={cluster[1]}"]
        return self.run("gradwire", command, *shape, *self.on_gpu, *flags)

    def device(self):
        job = ["--model=mlp", "--data=synthetic", "--steps=1"]
        return self.run("gradwire-trainer", *self.on_gpu, *job).splitlines()[0]

    def conformance(self):
        return self.run("gpu_test").splitlines()[-1]

    def case(self, folder):
        spec, saved = json.loads((folder / "case.json").read_text()), {}
        job = [f"--model={folder}/model.onnx", f"--data={folder}/data.npz", *spec["flags"]]
        job += [
            "--shuffle=false",
            "--block_bytes=1000",
            "--metrics=m.jsonl",
            "--save=m.safetensors",
        ]
        for cluster in CLUSTERS:
            self.gradwire("launch", cluster, *job)
            where = f"{folder.name} on {cluster}"
            lines = (self.scratch / "m.jsonl").read_text().splitlines()
            losses = [json.loads(line)["loss"] for line in lines]
            expect_close(f"{where}: loss", losses, spec["losses"], spec["tolerance"])
            saved[cluster] = read_tensors(self.scratch / "m.safetensors")
            for name, values in read_tensors(folder / "expected.safetensors").items():
                expect_close(
                    f"{where}: {name}", saved[cluster].get(name, []), values, spec["tolerance"]
                )
        if saved[1, 2] != saved[3, 2]:
            raise Failure(f"{folder.name}: 1 and 3 pservers give different weights")

    def cases(self):
        folders = sorted((HERE / "cases").iterdir())
        if self.options.cases:
            folders += sorted(
                spec.parent for spec in self.options.cases.resolve().glob("*/case.json")
            )
        for folder in folders:
            self.case(folder)
        return f"{len(folders)} cases train to PyTorch's weights on {len(CLUSTERS)} clusters"

    def compare(self):
        for model in (["--model=lenet"], ["--model=word2vec", "--vocabulary_size=300"]):
            self.gradwire(
                "compare", (2, 3), *model, "--data=synthetic", "--batch_size=8", "--momentum=0.9"
            )
        return "lenet and word2vec"

    def se_resnext50(self):
        job = ["--model=se_resnext50", "--data=synthetic", "--batch_size=8", "--lr=0.001"]
        return self.gradwire("compare", (2, 2), *job).splitlines()[-1]

    def benchmarks(self):
        probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
        alone = subprocess.run(probe, capture_output=True).returncode != 0
        trainer = ["env", f"LD_LIBRARY_PATH={library_path()}", f"{HERE}/bin/gradwire-trainer"]
        command = [
            sys.executable,
            "-m",
            "tools.bench.se_resnext",
            "--device=cuda",
            "--batch_size=64",
        ]
        command += [
            "--steps=20",
            "--rounds=1",
            f"--threads={min(16, len(os.sched_getaffinity(0)))}",
        ]
        command += [f"--trainer={shlex.join([*trainer, self.on_gpu[1]])}", *["--alone"] * alone]
        report = "se_resnext50" + (", with no PyTorch for CUDA to compare with" if alone else "")
        for title, flags in {
            "deterministic, float32": [],
            "any algorithm, TF32": ["--fast"],
        }.items():
            done = subprocess.run(
                [*command, *flags], cwd=HERE, capture_output=True, text=True, timeout=PATIENCE
            )
            if done.returncode != 0:
                raise Failure(done.stderr[-1500:])
            report += f"\n{title}:\n{done.stdout.rstrip()}"
        return report


def main():
    parts = ["conformance", "cases", "compare", "se_resnext50", "benchmarks"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--cases", type=Path, help="a folder of further cases")
    parser.add_argument("--plugin", type=os.path.abspath, default=HERE / "bin/libgradwire_cuda.so")
    options, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options, Path(scratch))
        for part in ["device", *options.only]:
            start = time.monotonic()
            try:
                report = getattr(check, part)()
                print(f"ok      {part} ({time.monotonic() - start:.0f} s): {report}", flush=True)
            except Exception as error:
                # A timeout has the output so far.
                print(f"FAILED  {part}: {error} {getattr(error, 'output', '')}"[:4000], flush=True)
                failed.append(part)
                if part == "device":
                    break
    print(f"FAIL: {', '.join(failed)}" if failed else f"PASS: {', '.join(options.only)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
