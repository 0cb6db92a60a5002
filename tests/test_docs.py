"""Fenced examples run, with a small model for the named one. Indented commands need real data, and only parse."""

import re
import shlex
import shutil

import pytest

from openvocab.cli import build_parser
from openvocab.files import CONFIGS
from openvocab.media.images import write_image
from tests.builders import picture
from tests.shared import ROOT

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


@each_page
def test_examples_run(page, tmp_path, monkeypatch, shapes, model_file, cli):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_file, "yolo-world-v2-s")
    shutil.copytree(shapes, "my_dataset")
    for name in ("street.jpg", "photos/a.jpg"):
        write_image(tmp_path / name, picture(160, 120))
    (tmp_path / "prompts.txt").write_text("red square\ndog\n")
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
        if language == "python":
            exec(code, {})
        for _, *arguments in map(shlex.split, code.splitlines()) if language == "sh" else ():
            status, _, errors = cli(*arguments, *["--epochs", 1] * (arguments[0] == "finetune"))
            assert status == 0, errors
