"""The README's commands and all fenced examples run, with small models. The rest need real data, and only parse."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from openvocab.cli import build_parser
from openvocab.engine import jobs
from openvocab.engine.jobs import read_config
from openvocab.files import CONFIGS
from openvocab.media.images import write_image
from openvocab.models.building import build_detector
from tests import datasets
from tests.builders import edadet_config, random_image, save_lively
from tests.shared import ROOT
from tests.test_configs import shorten, shrink

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_commands_parse_and_what_they_name_exists(page):
    text = page.read_text(encoding="utf-8")
    for tool, rest in re.findall(r"^ *(?:openvocab|(?:python|srun|torchrun) .*?tools/(\w+)\.py) (.*)$", text, re.M):
        assert build_parser().parse_args(shlex.split(f"{tool} {rest}", comments=True)).run
    for name in re.findall(r"\b(?:configs|benchmarks|examples)/[\w/.]*\w", text):
        assert (ROOT / name).exists()
    for name in re.findall(r"\| `(\w+/\w+\.py)`", text):
        assert list(CONFIGS.glob(f"*/{name}"))
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists()


@pytest.fixture
def users_folder(tmp_path, monkeypatch, shapes, model_file):
    """The working folder, with the files that the docs name."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_file, "yolo-world-v2-s")
    shutil.copytree(shapes, "my_dataset")
    for name in ("street.jpg", "photos/a.jpg"):
        write_image(tmp_path / name, random_image(160, 120))
    (tmp_path / "prompts.txt").write_text("red square\ndog\n")
    return tmp_path


def run_line(line, cli, monkeypatch):
    """Run one of our commands or scripts, in this process and as a single rank."""
    program, *arguments = shlex.split(line, comments=True)
    if program.endswith("openvocab"):
        status, _, errors = cli(*arguments, *(["--epochs", 1] if arguments[0] == "finetune" else []))
        assert status == 0, errors
        return
    script = next(at for at, argument in enumerate(arguments) if argument.startswith("tools/"))
    monkeypatch.setattr(sys, "argv", arguments[script:])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / arguments[script]), run_name="__main__")
    assert ended.value.code == 0


@pytest.fixture
def small_configs(monkeypatch):
    def read_small(path, options=None, read=jobs.read_config):
        config = read(path, options)
        if "model" in config:
            shrink(config.model, str(path))
            shorten(config)
        return config

    monkeypatch.setattr(jobs, "read_config", read_small)


def test_the_readmes_commands_run(users_folder, small_configs, cli, monkeypatch):
    save_lively(users_folder / "edadet-owl", edadet_config())
    datasets.write_data_root(users_folder / "data")
    lines = re.findall(r"^    ((?:openvocab|python|torchrun) .*)$", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert len(lines) >= 3
    for line in lines:
        run_line(line, cli, monkeypatch)
    assert (users_folder / "out/street.jpg").exists()
    assert len(list(users_folder.glob("work_dirs/*/model.safetensors"))) >= 2


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_the_quickstarts_commands_run(users_folder, small_configs, cli, monkeypatch):
    monkeypatch.delenv("OPENVOCAB_DATA", raising=False)
    command = ["make", "--dry-run", "--no-print-directory", "quickstart", "READY="]  # without the installation
    draw, *lines = subprocess.check_output(command, cwd=ROOT, text=True).replace("\\\n", "").splitlines()
    shutil.copytree("my_dataset", draw.partition("-m openvocab.data.shapes ")[2])  # the same, with fewer images
    for line in lines:
        if not line.startswith(("cat ", "echo ")):
            run_line(line, cli, monkeypatch)
    for name in ("metrics.json", "detections.jsonl", "novel.png"):
        assert (users_folder / "work_dirs/quickstart" / name).exists()


@each_page
def test_examples_run(page, users_folder, cli, monkeypatch):
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
        if code.startswith("_base_") or re.search("^model = ", code, re.M):
            base = "edadet/shapes.py" if "proposer" in code else "yolo_world/quickstart.py"
            Path("mine.py").write_text(code if code.startswith("_base_") else f"_base_ = 'openvocab::{base}'\n{code}")
            assert build_detector(read_config("mine.py").model)
        elif language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                run_line(line, cli, monkeypatch)
