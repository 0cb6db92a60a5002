"""`openvocab train`, as a script for torchrun and srun."""

import sys

from openvocab.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
