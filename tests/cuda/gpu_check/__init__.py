"""The GPU check, which docs/gpu-check.md describes.

`main` runs the list in `parts` through `scheduler`, and `report` keeps the results. Each part is a
function that `worker` calls with a `Context`, in a process of its own.
"""
