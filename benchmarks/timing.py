"""Timing rivals in turns, so that a machine's drift hits them alike."""

import statistics
import subprocess
import sys
import time

import torch

from openvocab.threads import core_count

_WITH_PEAK = """
from openvocab.cli import main
assert main() == 0
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def median_times(rivals, rounds=15, warm_up=3, pause=0.03):
    """Seconds for a call of each function in a dict. pause: seconds for the last rival's threads to stop spinning."""
    times = {name: [] for name in rivals}
    for index in range(warm_up + rounds):
        for name, call in rivals.items():
            torch.set_num_threads(core_count())  # Ultralytics lowers it for the whole process
            time.sleep(pause)
            started = time.perf_counter()
            call()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            if index >= warm_up:
                times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in times.items()}


def measure(arguments, folder):
    """The time and the peak memory of an openvocab command, as text."""
    started, command = time.perf_counter(), [sys.executable, "-c", _WITH_PEAK, *arguments]
    peak = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.split()[-2]
    return f"{time.perf_counter() - started:.1f} s, {int(peak) / 2**20:.2f} GB"


def describe_machine():
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    bf16 = "native bf16" if torch.cpu._is_avx512_bf16_supported() else "no native bf16"
    print(
        f"{core_count()} threads, {torch.backends.cpu.get_cpu_capability()}, {bf16}, {gpu}, torch {torch.__version__}"
    )


def report(what, ours, peer, target=None, unit="ms", factor=1000):
    """From the two sides' times."""
    verdict = "" if target is None else f" (target {target}: {'met' if peer / ours >= target else 'MISSED'})"
    print(
        f"{what}: {ours * factor:.4g} {unit} against {peer * factor:.4g}, {peer / ours:.2f} times{verdict}", flush=True
    )
