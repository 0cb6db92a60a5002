"""`openvocab test`, as a script for torchrun and srun."""

import sys

from openvocab.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
