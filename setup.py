from pathlib import Path

from setuptools import find_packages, setup

OPENVINO = ["openvino", "nncf"]
DEMO = ["gradio"]
CHECKS = [
    "pytest",
    "pytest-xdist",
    "ruff",
    "mypy",
    "import-linter",
    "types-PyYAML",
    "lvis==0.5.3",
    "tensorboard",
    "playwright",
]

setup(
    name="openvocab",
    version="0.1.0",
    description="Open-vocabulary object detection: YOLO-World and EdaDet on OpenMMLab",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="GPL-3.0-only",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["openvocab*", "yolo_world*", "edadet*"]),
        "openvocab.configs",
        "openvocab.class_lists",
    ],
    package_dir={"openvocab.configs": "configs", "openvocab.class_lists": "data"},
    package_data={
        "openvocab.configs": ["**/*.py"],
        "openvocab.class_lists": ["*.txt"],
        "openvocab.apis.finetuning": ["*.html"],
    },
    install_requires=[
        "torch>=2.10",
        "torchvision>=0.25",
        "mmengine==0.10.7",
        "mmcv-lite==2.0.1",  # MMYOLO asserts mmcv < 2.1
        "mmdet==3.3.0",
        "mmyolo==0.6.0",
        "open_clip_torch",
        "transformers",
        "safetensors",
        "huggingface_hub",
        "hotcoco>=1.3",
        "pycocotools",
        "pyarrow",
        "msgspec",
        "filelock",
        "platformdirs",
        "supervision>=0.34",
        "onnx",
        "onnxruntime",
        "timm",
        "tokenizers",
        "ftfy",
        "jinja2",
        "numpy>=2",
        "rich",
        "scipy",
        "textblob",
        "tqdm",
    ],
    extras_require={
        "openvino": OPENVINO,
        "demo": DEMO,
        "test": [*OPENVINO, *DEMO, *CHECKS],
        "benchmarks": [*OPENVINO, "ultralytics==8.4.190", "onnxslim", "lvis==0.5.3"],
    },
    entry_points={
        "console_scripts": ["openvocab = openvocab.cli:main"],
        "openvocab.plugins": ["yolo_world = yolo_world.plugin:PLUGIN", "edadet = edadet.plugin:PLUGIN"],
    },
)
