"""One `Detector` in several threads and processes, and what its calls take."""

import copy
import multiprocessing
import pickle
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from openvocab import Detector
from openvocab.errors import UserError
from tests.builders import assert_same_detections, edadet_config, random_image, save_lively, yolo_config
from tests.rehearsal import Rehearsal

IMAGES = [random_image(200, 120, seed) for seed in range(4)]
VOCABULARIES = [["cat", "dog"], ["red bus", "ant", "cup"]]
OPTIONS = {"precision": "fp32", "score_thr": 0.001, "max_detections": 10}


def signature(found):
    return tuple(found.data["class_name"]), found.class_id.tobytes(), found.xyxy.tobytes(), found.confidence.tobytes()


def check_under_threads(detector, in_thread=nullcontext):
    """Four threads detect while a fifth changes the prompts. Each result must be that of one of the vocabularies."""
    expected, done = [set() for _ in IMAGES], threading.Event()
    for prompts in VOCABULARIES:
        detector.set_prompts(prompts)
        for allowed, image in zip(expected, IMAGES, strict=True):
            allowed.add(signature(detector(image)))

    def change_prompts():
        with in_thread():
            while not done.wait(0.01):
                for prompts in VOCABULARIES:
                    detector.set_prompts(prompts)

    def detect(image):
        with in_thread():
            return {signature(detector(image)) for _ in range(4)}

    with ThreadPoolExecutor(5) as pool:
        changing = pool.submit(change_prompts)
        try:
            found = list(pool.map(detect, IMAGES))
        finally:
            done.set()
        changing.result()
    assert all(own <= allowed for own, allowed in zip(found, expected, strict=True))


@pytest.mark.parametrize("engine", ["openvino", "onnx", "torch"])
def test_threads_get_their_own_images_detections(model_file, engine):
    check_under_threads(Detector(model_file, engine=engine, **OPTIONS))


def test_threads_share_an_edadet_whose_classifier_reads_the_decoders_inputs(tmp_path):
    config = edadet_config({"type": "ObjectClassifier", "own_layers": 1})
    check_under_threads(Detector(save_lively(tmp_path / "model.safetensors", config), engine="torch", **OPTIONS))


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_threads_share_a_gpu(tmp_path, cuda_graphs):
    model = save_lively(tmp_path / "model.safetensors", yolo_config(input_size=64))
    with Rehearsal("cuda") as gpu, mock.patch("openvocab.hardware.choose_device", lambda _: gpu.device):

        class InThread(TorchDispatchMode):
            """A dispatch mode holds for one thread. As in CUDA, a capture sees only its own thread's work."""

            def __enter__(self):
                torch._C._set_only_lift_cpu_tensors(True)
                return super().__enter__()

            def __torch_dispatch__(self, *call, **named):
                return gpu.__torch_dispatch__(*call, **named)

        detector = Detector(model, engine="torch", device="cuda", cuda_graphs=cuda_graphs, **OPTIONS)
        check_under_threads(detector, InThread)
    assert bool(gpu.replays) == cuda_graphs


def test_a_stream_keeps_the_prompts_that_it_started_with(model_file):
    detector = Detector(model_file, VOCABULARIES[0], engine="torch", **OPTIONS)
    expected, stream = detector(IMAGES), detector.stream(IMAGES)
    detector.set_prompts(VOCABULARIES[1])
    assert list(map(signature, stream)) == list(map(signature, expected))


def test_a_pickle_works_in_another_process_and_folder_with_its_learned_prompts(tmp_path, model_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_file, "model.safetensors")
    detector = Detector("model.safetensors", engine="onnx", size=64, **OPTIONS)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    detector.set_prompts({"pet": ["cat", "dog"]})
    with mock.patch("openvocab.apis.finetuning.examples._STEPS", 3):
        detector.learn_prompt("mine", [(IMAGES[0], [[60, 30, 130, 100]])])
    unlearned = Detector(model_file, {"pet": ["cat", "dog"], "mine": "mine"}, engine="onnx", size=64, **OPTIONS)
    assert signature(unlearned(IMAGES[0])) != signature(detector(IMAGES[0]))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert signature(pool.submit(detector, IMAGES[0]).result()) == signature(detector(IMAGES[0]))

    pickled = pickle.dumps(detector)
    save_lively(tmp_path / "model.safetensors", yolo_config(input_size=64))
    with pytest.raises(UserError, match="other weights"):
        pickle.loads(pickled)


def test_a_copy_has_prompts_of_its_own_and_a_mapping_names_them(model_file):
    named = {"pet": ["cat", "dog"], "vehicle": "red bus"}
    detector = Detector(model_file, "ant", engine="onnx", **OPTIONS)
    twin = copy.deepcopy(detector)
    twin.set_prompts(named)
    assert (detector.names, twin.names) == (["ant"], ["pet", "vehicle"])
    assert signature(twin(IMAGES[0])) == signature(Detector(model_file, named, engine="onnx", **OPTIONS)(IMAGES[0]))


def test_a_tensor_is_refused(model_file):
    detector, tensor = Detector(model_file, engine="onnx"), torch.from_numpy(IMAGES[0])
    for given in (tensor, tensor.permute(2, 0, 1), [tensor]):
        with pytest.raises(UserError, match="torch tensor of shape"):
            detector(given)


def test_a_stream_takes_any_source_and_names_a_damaged_file(tmp_path, model_file):
    detector, video = Detector(model_file, engine="onnx", **OPTIONS), tmp_path / "v.avi"
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter_fourcc(*"FFV1"), 10, (200, 120))
    for number, image in enumerate(IMAGES):
        writer.write(image)
        cv2.imwrite(str(tmp_path / f"{number}.png"), image)
    writer.release()
    expected = detector(IMAGES)
    for source in (str(video), video, str(tmp_path / "*.png"), np.stack(IMAGES)):
        for found, wanted in zip(detector.stream(source), expected, strict=True):
            assert_same_detections(found, wanted)
    assert len(list(detector.stream(IMAGES[0]))) == 1

    (tmp_path / "3.png").write_bytes(b"junk")
    stream = detector.stream(tmp_path)
    assert [signature(next(stream)) for _ in range(3)] == list(map(signature, expected[:3]))
    with pytest.raises(UserError, match=r"3\.png"):
        next(stream)
    with pytest.raises(UserError, match="does not exist"):
        detector.stream("missing.mp4")
