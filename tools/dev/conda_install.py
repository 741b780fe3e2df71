"""Installs conda-forge packages where there is no micromamba. Usage: PREFIX SPEC..."""

import asyncio
import sys

import rattler  # type: ignore[import-not-found]


async def main(prefix: str, specs: list[str]) -> None:
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=system)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
