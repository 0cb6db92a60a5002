from pathlib import Path

from setuptools import find_packages, setup

OPENVINO = ["openvino>=2026.0", "nncf>=3.0"]
DEMO = ["starlette>=1.6", "uvicorn>=0.30"]  # Starlette's `max_body_size`
TRACK = ["trackers>=2.6,<3"]  # media/tracking.py reads its list of tracks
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
    "markdown-it-py",
    "fastapi",  # for the recipe of docs/serving.md
    "httpx2",  # for its test client
    "ncnn",
    "pnnx",
]

setup(
    name="openvocab",
    version="0.2.0",
    description="Open-vocabulary object detection: YOLO-World, EdaDet and OWL-ViT on OpenMMLab",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="GPL-3.0-only",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["openvocab*", "yolo_world*", "edadet*", "owl_vit*"]),
        "openvocab.configs",
        "openvocab.class_lists",
    ],
    package_dir={"openvocab.configs": "configs", "openvocab.class_lists": "data"},
    package_data={
        "openvocab.configs": ["**/*.py"],
        "openvocab.class_lists": ["*.txt"],
        "openvocab.apis.demo": ["page/*"],
        "openvocab.apis.finetuning": ["*.html"],
    },
    install_requires=[
        "torch>=2.10",
        "torchvision>=0.25",
        "mmengine==0.10.7",
        "mmcv-lite==2.0.1",  # MMYOLO asserts mmcv < 2.1
        "mmdet==3.3.0",
        "mmyolo==0.6.0",
        "setuptools>=69",  # MMEngine imports distutils, which only setuptools has since Python 3.12
        "anyascii>=0.3",
        "av>=18.1",  # its FFmpeg can refuse redirects
        "certifi",
        "filelock>=3.13",
        "ftfy>=6.2",
        "hotcoco>=1.3",
        "huggingface_hub>=1.3",
        "jinja2>=3.1",
        "matplotlib>=3.9",
        "msgspec>=0.19",
        "noto-cjk-sans-jp-regular==0.0.1",  # a font, for Chinese, Japanese and Korean names
        "numpy>=2",
        "onnx>=1.18",
        "onnxruntime>=1.32",  # up to at least 1.30, our graphs fail on an image without candidates
        "open_clip_torch>=3.2",
        "opencv-python>=4.11",
        "pillow>=11.3",  # AVIF
        "pillow-heif>=1.1",
        "platformdirs>=4",
        "pyarrow>=18",
        "pycocotools>=2.0.8",
        "pymupdf-fonts>=1.0.5",  # FiraGO, for names in most other scripts
        "pyyaml>=6.0.1",
        "rich>=13.7",
        "safetensors>=0.5",
        "scipy>=1.13",
        "supervision>=0.34",  # CompactMask
        "textblob>=0.19",
        "timm>=1.0.17",
        "tokenizers>=0.22.1",
        "tqdm>=4.66",
        "transformers>=5",
    ],
    extras_require={
        "openvino": OPENVINO,
        "demo": DEMO,
        "track": TRACK,
        "test": [*OPENVINO, *DEMO, *TRACK, *CHECKS],
        "benchmarks": [*OPENVINO, *TRACK, "ultralytics==8.4.190", "onnxslim", "lvis==0.5.3"],
    },
    entry_points={
        "console_scripts": ["openvocab = openvocab.cli:main"],
        "openvocab.plugins": [
            "yolo_world = yolo_world.plugin:PLUGIN",
            "edadet = edadet.plugin:PLUGIN",
            "owl_vit = owl_vit.plugin:PLUGIN",
        ],
    },
)
