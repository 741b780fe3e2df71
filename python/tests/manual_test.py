"""The manual's examples work. Each page's run in order, beside the files that they name."""

import gzip
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.processes.click_data import criteo_rows
from tests.processes.harness import ENVIRONMENT, ROOT, write_dataset, write_token
from tests.processes.log_data import click_log

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Lines that need other hosts or Paddle, or what `./dev clusters`, `example`, `bench` or
# `gpu-check` has.
ELSEWHERE = re.compile(
    r"dev |srun|mpirun|-m paddle|kubectl|^tensorboard|a:7000|bench|gpu-check|^cd "
)
# It cuts each job short, and leaves no server behind.
SHIM = """
gradwire() {
  if [[ $1 == launch && " $* " != *" -- "* ]]; then set -- "$@" --steps=2; fi
  if [[ $1 == serve ]]; then exec gradwire "$@"; fi
  command gradwire "$@"
}
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
"""
# What the examples take for granted.
PRELUDE = """
import numpy, safetensors.torch, torch
import gradwire.torch as gw
torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
x, inputs, labels = torch.ones(2, 4), numpy.ones((9, 4), "float32"), numpy.arange(9) % 3
class Loader(list):
    state_dict = load_state_dict = lambda *_: {}
loader = Loader([(x, torch.arange(2))] * 8)
dataset = torch.utils.data.TensorDataset(torch.randn(9, 4), torch.arange(9) % 3)
loss_function, steps = torch.nn.functional.cross_entropy, 2
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
"""
TRAINING = """
optimizer = gw.DistributedOptimizer(optimizer, model)
model(x).sum().backward()
optimizer.step()
"""


def examples(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S)


def prepare(folder):
    write_dataset(folder / "images", 64)
    write_token(folder / "token")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "bazel-bin").symlink_to(ROOT / "examples/own_model")
    rows = np.ones((9, 4), np.float32)
    for name in ("test", "new"):
        np.savez(folder / f"{name}.npz", x=rows, label=np.arange(9) % 3)
    np.savez(folder / "flowers.npz", x=np.ones((2, 3, 32, 32), np.float32), label=[0, 4])
    for name in ("monday", "tuesday", "held_out", "candidates"):
        click_log(300, 0).to_csv(folder / f"{name}.csv", index=False)
    (folder / "train.py").write_text(PRELUDE + TRAINING)
    (folder / "new.csv").write_text("1,2,3,4\n")
    (folder / "new.tsv").write_text("".join(criteo_rows(3, 0, labelled=False)))
    (folder / "day_0.tsv.gz").write_bytes(gzip.compress("".join(criteo_rows(300, 1)).encode()))
    (folder / "day_0.csv.gz").write_bytes(gzip.compress(b"1,2,3,4,0\n4,3,2,1,2\n"))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples(scripts, tmp_path, page):
    prepare(tmp_path)
    lines = [SHIM, "JOB='--model=mlp --data=images' IMAGE=image.invalid"]
    if "--model=model.onnx" in page.read_text():
        export = next(text for _, text in examples(ROOT / "docs/own-models.md"))
        lines += [] if page.name == "own-models.md" else [f"python - <<'END'\n{PRELUDE}{export}END"]
    if "base.safetensors" in page.read_text():
        base = "--model=se_resnext50 --data=flowers.npz --save=base.safetensors"
        lines.append(f"gradwire-trainer {base} --steps=0")
    for language, text in examples(page):
        if language == "sh":
            text = text.replace("\\\n", "").replace("/usr/share/datasets/fashion-mnist", "images")
            lines += [line for line in text.splitlines() if not ELSEWHERE.search(line)]
        else:
            prelude = PRELUDE if re.search(r"torch|optimizer", text) else ""
            lines.append(f"cat >script.py <<'END'\n{prelude}{text}END")
            lines.append("gradwire launch --pservers=1 --trainers=1 -- python script.py")
    env = {
        **scripts.env,
        "HOME": str(tmp_path),
        "GLOO_SOCKET_IFNAME": "lo",
        "no_proxy": "*",
        "PATH": f"{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}",
    }
    text = "\n".join(lines).replace("127.0.0.1:8000", scripts.cluster.closed_port())
    scripts.cluster.start("bash", "-exc", text, env=env).expect(0)


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w/-]+\.md|(?=#))#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert anchor in anchors(target) | {""}, f"{page.name}: {name}#{anchor}"
