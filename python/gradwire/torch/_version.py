"""Raises ImportError, when it is imported, if PyTorch is too old."""

import torch

# In earlier versions, a crafted checkpoint can run code despite `torch.load(weights_only=True)`.
# pyproject.toml has the same bound.
OLDEST = (2, 10)

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST:
    raise ImportError(
        f"gradwire.torch needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, but this is "
        f"{torch.__version__}; run: pip install --upgrade torch"
    )
