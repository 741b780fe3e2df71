"""Runs a whole job between network namespaces with shaped links, and counts its bytes.

It prints trainer 0's output, and then a line of JSON with the job's seconds and all trainers' bytes
in both directions, with the packets' headers. Start it under `unshare --map-root-user --net`.
"""

import json
import os
import time

from links import new_parser, run_job


def main() -> None:
    parser = new_parser(__doc__, "A script gets its options from variables such as GRADWIRE_MODE.")
    parser.add_argument("command", nargs="+", help="a trainer, after --")
    flags = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    start = time.monotonic()
    output, traffic = run_job(flags.command, flags)
    print(output + json.dumps({"seconds": round(time.monotonic() - start, 1), "bytes": traffic}))


if __name__ == "__main__":
    main()
