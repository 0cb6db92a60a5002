import codecs
import io
import json
import os
import subprocess
import sys
import tarfile
from collections import Counter
from functools import cache
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
import pytest
import torch

from openvocab.apis.labelling import job
from openvocab.apis.labelling.captions import read_captioned
from openvocab.apis.labelling.journal import Journal
from openvocab.apis.labelling.labeller import Example, Labeller
from openvocab.data.dataset import open_dataset
from openvocab.engine import jobs
from openvocab.errors import UserError
from openvocab.media.detections import ImageDetections
from openvocab.text.encoders import ClipTextEncoder
from openvocab.text.towers import load_clip
from tests.builders import random_image, write_config
from tests.shared import ROOT

PAIRS = [("a.jpg", 'A "red" bus, parked'), ("b é.jpg", "a dog"), ("a.jpg", "a cat")]
CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def clip_is_loaded_once():
    with mock.patch.multiple(Labeller.__module__, load_clip=cache(load_clip), ClipTextEncoder=cache(ClipTextEncoder)):
        yield


def test_every_input_form_gives_each_image_once(tmp_path):
    images = [{"id": 1, "file_name": "a.jpg"}, {"id": "2", "file_name": "b é.jpg"}]
    annotations = [{"image_id": 1 + (file != "a.jpg"), "caption": caption} for file, caption in PAIRS]
    forms = {
        "a.json": json.dumps({"images": images, "annotations": annotations}),
        "a.jsonl": "".join(json.dumps({"file": file, "caption": caption}) + "\n\n" for file, caption in PAIRS),
        "a.tsv": "".join(f"{file}\t{caption}\n" for file, caption in PAIRS),
        "sheet.tsv": 'Caption\tFile\n"A ""red"" bus, parked"\ta.jpg\na dog\tb é.jpg\na cat\ta.jpg\n\t\n',
    }
    for name, text in forms.items():
        for content in (text.encode(), codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()):
            (tmp_path / name).write_bytes(content)
            found = [each[:2] for each in read_captioned(tmp_path / name, tmp_path)]
            assert found == [("a.jpg", [PAIRS[0][1], "a cat"]), ("b é.jpg", ["a dog"])]
    (tmp_path / "a.tsv").write_text("a.jpg\ta dog\na cat\tb.jpg\n")
    with pytest.raises(UserError, match="line 2"):
        list(read_captioned(tmp_path / "a.tsv", tmp_path))


@pytest.fixture
def inputs(tmp_path):
    for index in range(9):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), random_image(120, 80, index))
    (tmp_path / "corrupt.jpg").write_bytes(b"junk")
    lines = [f"{index}.jpg\tA dog near a red bus" for index in range(9)]
    lines += ["0.jpg\t", "1.jpg\tso very quickly", "2.jpg\ta cat", "gone.jpg\ta dog", "corrupt.jpg\ta dog"]
    (tmp_path / "captions.tsv").write_text("\n".join([*lines, "3.jpg\t" + "dog " * 80]))
    return tmp_path / "captions.tsv", tmp_path


def test_a_stopped_job_is_finished_by_two_ranks_and_its_output_trains(
    inputs, tmp_path, model_file, shapes, monkeypatch
):
    options = {"teacher": str(model_file), "region_thr": 0.2, "image_thr": 0}
    counts = job.label(*inputs, tmp_path / "whole.json", **options)
    skipped = [
        "empty captions",
        "captions without a noun",
        "captions too long for CLIP",
        "images missing",
        "images corrupt",
    ]
    assert [counts[stage] for stage in skipped] == [1] * 5
    assert (tmp_path / "whole.sheet.jpg").exists()

    def die_while_appending(journal, entries, append=Journal.append):
        append(journal, entries)
        journal._own.write_bytes(journal._own.read_bytes()[:-20])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", die_while_appending)
        job.label(*inputs, tmp_path / "out.json", **options)
    (script := tmp_path / "run.py").write_text(
        "import sys, tests.builders, openvocab.cli; sys.exit(openvocab.cli.main())"
    )
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
        script,
    ]
    command += [
        "label",
        *inputs,
        "--out",
        tmp_path / "out.json",
        "--teacher",
        model_file,
        "--region-thr",
        "0.2",
        "--image-thr",
        "0",
    ]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"})
    whole, resumed = (json.loads((tmp_path / name).read_text()) for name in ("whole.json", "out.json"))
    assert [(each["file_name"], each["caption"]) for each in resumed["images"]] == [
        (each["file_name"], each["caption"]) for each in whole["images"]
    ]
    assert resumed["info"]["counts"]["images"] == 11
    assert resumed["info"]["teacher"] == "model.safetensors"

    table = open_dataset(tmp_path / "out.json").table
    assert set(table.names) <= {"dog", "red bus", "cat"}
    assert table.regions.num_rows == resumed["info"]["counts"]["boxes kept"] > 0
    for datasets, has_box_loss in (
        ([tmp_path / "out.json"], False),
        ([tmp_path / "out.json", shapes / "train.json"], True),
    ):
        config = jobs.read_config(write_config(tmp_path, shapes), ["train_cfg.max_epochs=1"])
        config.train_dataloader.dataset = [{"annotations": str(each)} for each in datasets]
        logs = jobs.train(config, tmp_path / "work").message_hub
        assert logs.get_scalar("train/loss_cls").min() > 0
        assert (logs.get_scalar("train/loss_bbox").max() + logs.get_scalar("train/loss_dfl").max() > 0) == has_box_loss


def test_a_shards_names_never_choose_where_we_write(tmp_path, model_file):
    with tarfile.open(tmp_path / "00000.tar", "w") as shard:
        for key in ("../../outside", f"{tmp_path}/absolute"):
            for suffix, content in (
                (".jpg", cv2.imencode(".jpg", random_image(120, 80))[1].tobytes()),
                (".txt", b"a dog"),
            ):
                member = tarfile.TarInfo(key + suffix)
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    job.label(tmp_path, tmp_path / "a/b/images", tmp_path / "out.json", str(model_file), region_thr=0, image_thr=0)
    written = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.jpg"))
    assert [name.partition("-")[0] for name in written] == [
        "a/b/images/00000/000000",
        "a/b/images/00000/000001",
        "out.sheet.jpg",
    ]
    assert open_dataset(tmp_path / "out.json", tmp_path / "a/b/images").read_image(1).shape == (80, 120, 3)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["v1.0/0.photo.jpg", "v1.0/0.txt"], [("v1.0/0.photo.jpg", "v1.0/0.txt")]),
        (["0.caption.txt", "0.depth.png", "0.jpg", "._0.jpg", "0.json"], [("0.jpg", "0.caption.txt")]),
        (["0.alt.txt", "0.jpg", "0.seg.png", "0.txt"], [("0.jpg", "0.txt")]),
        (["a.1.jpg", "a.1.txt", "a.2.jpg", "a.2.txt"], [("a.1.jpg", "a.1.txt"), ("a.2.jpg", "a.2.txt")]),
    ],
)
def test_a_webdataset_key_ends_at_the_first_dot(tmp_path, files, expected):
    with tarfile.open(tmp_path / "0.tar", "w") as shard:
        for name in files:
            member = tarfile.TarInfo(name)
            member.size = len(name)
            shard.addfile(member, io.BytesIO(name.encode()))
    assert [(each.read().decode(), *each.captions) for each in read_captioned(tmp_path / "0.tar", tmp_path)] == expected


def test_only_a_result_replaces_a_file_and_only_an_earlier_result(tmp_path, model_file):
    captions, out, empty = tmp_path / "captions.tsv", tmp_path / "out.json", tmp_path / "empty"
    captions.write_text("0.jpg\ta dog\n")
    cv2.imwrite(str(tmp_path / "0.jpg"), random_image(120, 80))
    empty.mkdir()
    out.write_text('{"images": [], "annotations": []}')
    with pytest.raises(UserError, match="is not a result of `label`"):
        job.label(captions, tmp_path, out, str(model_file), 0, 0)
    out.unlink()
    (tmp_path / "out.sheet.jpg").write_bytes(b"a photo")
    job.label(captions, tmp_path, out, str(model_file), 0, 0)
    assert (tmp_path / "out.sheet.jpg").read_bytes() == b"a photo"
    assert (tmp_path / "out.sheet-2.jpg").exists()
    good = out.read_bytes()
    for images, threshold, cause in ((empty, 0, "images missing: 1"), (tmp_path, 1, "Lower --region-thr")):
        with pytest.raises(UserError, match=cause):
            job.label(captions, images, out, str(model_file), threshold, 0)
        assert out.read_bytes() == good
    (tmp_path / "0.jpg").rename(empty / "0.jpg")
    assert job.label(captions, empty, out, str(model_file), 0, 0)["boxes kept"]


def test_the_filter_follows_its_formulas():
    image = np.zeros((100, 200, 3), np.uint8)
    image[:, :100, 2] = image[:, 100:, 0] = 255
    boxes = np.float32([[0, 0, 100, 100], [2, 0, 100, 100], [100, 0, 200, 100]])
    teacher = SimpleNamespace(detect=lambda *_: [ImageDetections(boxes, np.float32([0.5, 0.4, 0.5]), np.zeros(3, int))])
    teacher.can_read = lambda phrase: True
    labeller, counts = Labeller(teacher, CPU, 0, 0), Counter()
    example = Example(image, labeller.parse(["a red wall"], counts), counts)
    ((record,),) = labeller([example])
    crops = labeller._embed_images([image[:, :100], image[:, 100:], image])
    scores = np.sqrt(0.5 * crops[:2] @ labeller.text.embed(["red wall"])[0])
    assert [region["score"] for region in record["regions"]] == pytest.approx(scores, abs=2e-3)
    assert record["score"] == pytest.approx(
        np.sqrt(crops[2] @ labeller.text.embed(["a red wall"])[0] * scores.mean()), abs=2e-3
    )
    labeller.region_thr = scores.mean()
    assert [each["bbox"] for each in labeller([example])[0][0]["regions"]] == [[0, 0, 100, 100]]
    labeller.image_thr = 0.9
    assert labeller([example]) == [[]]


@pytest.mark.parametrize(
    "text",
    [
        '\ufefffile,caption\r\n\r\na.jpg,"A dog, a cat"\r\n',
        "sep=;\nFile;Caption;Notes\na.jpg;A dog, a cat;seen\n;;\n",
        'a.jpg, "A dog, a cat"',
        "a.jpg\tA dog, a cat\n",
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert [each[:2] for each in read_captioned(tmp_path / "a.csv", tmp_path)] == [("a.jpg", ["A dog, a cat"])]


def test_a_caption_is_never_cut_at_a_comma(tmp_path):
    (tmp_path / "a.csv").write_text("a.jpg,A dog, a cat\n")
    with pytest.raises(UserError, match="line 1: too many columns"):
        list(read_captioned(tmp_path / "a.csv", tmp_path))
