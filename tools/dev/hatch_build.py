"""Makes `pip install .` build the package's native module through Bazel."""

import os
import subprocess
import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TARGET = "//python:gradwire/_native.so"


class BazelHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("an editable install would lack the native module; leave out -e")
        # pip's isolation must not reach the environments that ./dev may have to make.
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        command = [
            "./dev",
            "bazel",
            "build",
            f"--repo_env=GRADWIRE_PYTHON={sys.executable}",
            TARGET,
        ]
        subprocess.run(command, cwd=self.root, env=environment, check=True)
        built = os.path.join(self.root, "bazel-bin/python/gradwire/_native.so")
        build_data["force_include"][built] = "gradwire/_native.so"
        build_data.update(pure_python=False, infer_tag=True)
