# `make test` and `make quickstart` need only Python 3.11 or later. TORCH=2.10.0 chooses the PyTorch release.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# 2.10 is the last release whose default wheel has kernels for GPUs before Turing, such as the V100.
OLD_GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | awk '$$1 > 0 && $$1 < 7.5')
INSTALLED_TORCH := $(patsubst $(VENV)/torch-%,%,$(wildcard $(VENV)/torch-*))
TORCH ?= $(or $(INSTALLED_TORCH),$(if $(OLD_GPU),2.10.0,2.14.1))
READY := $(VENV)/torch-$(TORCH)

QUICKSTART := configs/yolo_world/quickstart.py
OUT := work_dirs/quickstart
SHAPES := $(or $(OPENVOCAB_DATA),data)/shapes

.PHONY: install lint test test-slow quickstart

install: $(READY)

$(READY): setup.py
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/torch-*
	$(BIN)/pip install --quiet torch==$(TORCH) --editable '.[test]'
	@# MMEngine requires opencv-python, which needs a libGL that bare servers lack.
	$(BIN)/python -c 'import cv2' 2>/dev/null || { $(BIN)/pip uninstall --quiet --yes opencv-python && \
		$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless; }
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

test-slow: $(READY)
	$(BIN)/pytest -m slow -s

quickstart: $(READY)
	$(BIN)/python -m openvocab.data.shapes $(SHAPES)
	$(BIN)/python tools/train.py $(QUICKSTART) --work-dir $(OUT)
	$(BIN)/python tools/test.py $(QUICKSTART) $(OUT)/model.safetensors --work-dir $(OUT)
	$(BIN)/openvocab predict $(OUT)/model.safetensors $(SHAPES)/novel.png --prompts-file $(SHAPES)/names.txt \
		--size 384 --out $(OUT)/detections.jsonl --save-dir $(OUT)
	@cat $(OUT)/metrics.json
	@echo "The model, its metrics and an image of its detections are in $(OUT)."
