"""Seeding other people's transforms for one sample, so that resuming is exact whatever they draw from."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import cv2
import numpy as np
import torch

Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator


@contextmanager
def seeded(seed: int, held: Sequence[Generator] = ()) -> Iterator[None]:
    """Seed the global generators of Python, NumPy, PyTorch and OpenCV. All but OpenCV's get their states back after.

    held: other generators to seed.
    """
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # Most of them are Mersenne Twisters, which would give related numbers from one seed.
    seeds = np.random.SeedSequence(seed).generate_state(4 + len(held)).tolist()
    python_seed, numpy_seed, torch_seed, opencv_seed, *held_seeds = seeds
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)
    cv2.setRNGSeed(opencv_seed // 2)  # it takes a signed number, and has no way to read its state
    for generator, own_seed in zip(held, held_seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own_seed)
        else:
            generator.seed(own_seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def held_generators(transforms: Sequence[object]) -> list[Generator]:
    """Find the generators that transforms keep as attributes, through any wrappers such as `RandomChoice`."""
    generators: list[Generator] = []
    pending, seen = list(transforms), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Generator):
            generators.append(value)
        elif isinstance(value, list | tuple):
            pending += value
        elif callable(value) and not isinstance(value, type):
            pending += getattr(value, "__dict__", {}).values()
    return generators
