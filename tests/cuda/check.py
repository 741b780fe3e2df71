"""The entry point of the GPU check. It runs in the folder that pack.py makes."""

import sys

from tests.cuda.gpu_check.main import main

if __name__ == "__main__":
    sys.exit(main())
