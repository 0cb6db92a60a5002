"""EdaDet's Table 4 at a small scale: `tools/train.py` and `tools/test.py` on the configs of `configs/edadet/small`.

It reads COCO from `data/`, and writes about 15 GB of frozen features to `work_dirs/`. Finished rows are not run again.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).parents[1] / "tools"
ROWS = [
    *("clip_alone", "edadet_plus", "edadet", "early_stages_alone", "self_training"),
    *("row1_text_classifier", "row2_decoupled", "row3_ensembled"),
    *("row411_all_bins", "row412_top49", "row413_top144", "row414_with_clip", "row43_conv2", "row44_conv3"),
    *("trained_backbone", "trained_backbone_early_stages_alone"),
]


def run(tool, row, *arguments):
    command = [sys.executable, TOOLS / f"{tool}.py", f"configs/edadet/small/{row}.py", *arguments]
    subprocess.run(command, stdout=sys.stderr, check=True)


def metrics(row, seed):
    """Give a row's metrics, after running it if they are missing."""
    folder = Path("work_dirs", f"small_{row}_seed{seed}" if seed else f"small_{row}")
    if not (folder / "metrics.json").exists():
        if row == "self_training":
            metrics("edadet", 0)
            run("test", "novel_labels", "work_dirs/small_edadet/model.safetensors")
        if row == "clip_alone":
            run("test", row, "edadet-zero", "--work-dir", folder)
        else:
            run("train", row, "--work-dir", folder, "--cfg-options", f"randomness.seed={seed}")
    return json.loads((folder / "metrics.json").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="the configs' names (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.rows:
        found = metrics(name, options.seed)
        print(f"{name}: base AP50 {found['AP50_base']:.3f}, novel AP50 {found['AP50_novel']:.3f}", flush=True)
