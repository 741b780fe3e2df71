"""The part that trains small ONNX models to the weights that PyTorch reached in float64."""

import json
from pathlib import Path

from tests.cuda.gpu_check.context import ROOT, attempt_each
from tests.cuda.gpu_check.tensor_files import expect_close, expect_close_files, expect_same_bytes

# Pservers and trainers. The first is one process.
CLUSTERS = [(0, 1), (1, 2), (3, 2), (2, 4)]


def train_case(context, folder):
    spec = json.loads((folder / "case.json").read_text())
    flags = [f"--model={folder}/model.onnx", f"--data={folder}/data.npz", *spec["flags"]]
    flags += ["--shuffle=false", "--block_bytes=1000"]

    def train(cluster):
        job = context.train(*flags, cluster=cluster, save=True)
        expect_close("loss", job.losses(), spec["losses"], spec["tolerance"])
        expect_close_files(job.model, folder / "expected.safetensors", spec["tolerance"])
        return job

    jobs = dict(zip(CLUSTERS, attempt_each(train, CLUSTERS), strict=True))
    expect_same_bytes("1 and 3 pservers", [jobs[1, 2], jobs[3, 2]])


def train_cases(context):
    roots = filter(None, [ROOT / "cases", context.options.cases])
    folders = [spec.parent for root in roots for spec in sorted(Path(root).glob("*/case.json"))]
    attempt_each(lambda folder: train_case(context, folder), folders, at_a_time=2)
    return f"{len(folders)} cases train to PyTorch's weights on {len(CLUSTERS)} clusters"
