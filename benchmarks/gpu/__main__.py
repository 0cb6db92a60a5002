"""Run one part of the GPU's checks and timings. Each part stands alone, and needs no network."""

import argparse
import os
import pkgutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import CHECKS, TIMINGS


def main():
    parts = CHECKS | TIMINGS
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("part", metavar="PART", choices=parts, help=", ".join(parts))
    parser.add_argument("--rehearse", action="store_true", help="run it small, on the CPU")
    parser.add_argument("--cpu", action="store_true", help="run it at full size on the CPU")
    options, started = parser.parse_args(), time.perf_counter()
    on_cpu = options.rehearse or options.cpu
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        # Set before PyTorch is imported. Embeddings from random weights must stay out of the user's cache.
        os.environ |= {"OPENVOCAB_CACHE": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
        if on_cpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch

        from benchmarks.gpu.setup import Setup
        from benchmarks.timing import describe_machine

        if not on_cpu and not torch.cuda.is_available():
            parser.error("PyTorch sees no GPU. Add --rehearse to run the part on the CPU.")
        describe_machine()
        run = pkgutil.resolve_name(f"benchmarks.gpu.{parts[options.part]}")
        run(Setup(Path(folder), "cpu" if on_cpu else "cuda", small=options.rehearse))
    print(f"{options.part} finished in {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
