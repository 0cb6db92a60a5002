"""Links lead somewhere, and the README's commands and all fenced examples run, with small models. The rest parse."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from openvocab.cli import build_parser
from openvocab.engine import jobs
from openvocab.engine.jobs import read_config
from openvocab.files import CONFIGS
from openvocab.media.images import write_image
from openvocab.models.building import build_detector
from tests.builders import edadet_config, random_image, save_lively
from tests.shared import ROOT
from tests.test_configs import shorten, shrink

README, CHANGELOG = ROOT / "README.md", ROOT / "CHANGELOG.md"
PAGES = [README, CHANGELOG, *sorted(ROOT.glob("docs/*.md"))]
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


def rendered(page):
    return MarkdownIt().enable("table").render(page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each link or image within the project."""
    targets = re.findall(r'(?:href|src)="(?!\w+:)([^"#]*)#?([^"]*)"', rendered(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


@cache
def anchors(page):
    """Those that GitHub gives the headings."""
    titles = re.findall(r"<h\d>(.*?)</h\d>", rendered(page))
    return {re.sub(r"<.*?>|&\w+;|[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@each_page
def test_links_lead_to_files_and_headings(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [f"{path.name}#{anchor}" for path, anchor in links(page) if anchor and anchor not in anchors(path)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\) \|", README.read_text(encoding="utf-8"), re.M)
    assert sorted(ROOT / name for name in listed) == sorted(PAGES[1:])


def test_the_changelog_has_the_packages_version():
    (version,) = re.findall(r'version="(.*?)"', (ROOT / "setup.py").read_text(encoding="utf-8"))
    assert re.search(r"^## (\d\S*)", CHANGELOG.read_text(encoding="utf-8"), re.M)[1] == version


@pytest.fixture
def users_folder(tmp_path, monkeypatch, shapes, model_file):
    """The working folder, with the files that the docs name."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_file, "yolo-world-v2-s")
    shutil.copytree(shapes, "my_dataset")
    for name in ("street.jpg", "photo.jpg", "photos/a.jpg"):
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
    if arguments[:2] == ["-m", "openvocab.data.shapes"]:
        shutil.copytree("my_dataset", arguments[2])  # the same, with fewer images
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
    shutil.copy("yolo-world-v2-s", "owlvit-b32")
    monkeypatch.delenv("OPENVOCAB_DATA", raising=False)
    for line in re.findall(r"^    ((?:openvocab|python|torchrun) .*)$", README.read_text(encoding="utf-8"), re.M):
        run_line(line, cli, monkeypatch)
    assert (users_folder / "out/photo.jpg").exists()
    assert (users_folder / "labelled/annotations/instances_default.json").exists()
    assert len(list(users_folder.glob("work_dirs/*/model.safetensors"))) >= 2


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_the_quickstarts_commands_run(users_folder, small_configs, cli, monkeypatch):
    monkeypatch.delenv("OPENVOCAB_DATA", raising=False)
    command = ["make", "--dry-run", "--no-print-directory", "quickstart", "READY="]  # without the installation
    for line in subprocess.check_output(command, cwd=ROOT, text=True).replace("\\\n", "").splitlines():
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
