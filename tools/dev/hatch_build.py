"""Makes `pip install .` build the native module and the programs through Bazel."""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULE = "gradwire/_native.so"


class BazelHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("an editable install would lack the native module; leave out -e")
        # pip's isolation must not reach the environments that ./dev may have to make.
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        python = f"--repo_env=GRADWIRE_PYTHON={sys.executable}"
        for command in (["build"], ["bazel", "build", python, f"//python:{MODULE}"]):
            subprocess.run(["./dev", *command], cwd=self.root, env=environment, check=True)

        root = Path(self.root)
        self._staging = Path(tempfile.mkdtemp())
        bundle = runpy.run_path(str(root / "tools/dev/bundle.py"))["bundle"]
        bundle(root / "bazel-bin", self._staging / "_bundle", root / "bazel-bin/python" / MODULE)
        for path in self._staging.iterdir():
            build_data["force_include"][str(path)] = f"gradwire/{path.name}"
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._staging)
