"""What the inference path needs to know about a model, whichever backend runs it."""

import msgspec

from openvocab.errors import UserError

STRIDE = 32
MAX_SIZE = 4096


class Settings(msgspec.Struct, frozen=True):
    """A model's preprocessing and postprocessing.

    input_size: the long side that images are scaled to.
    square: whether evaluation pads images to the full square, or only to the stride.
    nms_iou: a box that overlaps a better one of its class by more is dropped.
    score_thr: prediction's default.
    """

    input_size: int = 640
    square: bool = True
    nms_iou: float = 0.7
    score_thr: float = 0.25

    def __post_init__(self) -> None:
        check_size(self.input_size)


class ModelInfo(msgspec.Struct):
    """What prediction needs to know about a model. An export carries it as metadata.

    classes, prompts: the names that it looks for by default, and each one's prompts. Both may be empty.
    identity: of the weights that all prompts share. Learned prompts hold only for these.
    text_identity: the text encoder's, under which its embeddings are cached.
    learned, learned_width: the learned part of some prompts' embeddings; that of all others is zeros.
    fixed_size: whether it takes only squares of `input_size`.
    fixed_vocabulary: whether it finds only its own classes.
    ignores_case: for a fixed vocabulary, whether the text encoder took upper and lower case for the same.
    in_unknown_script: the prompts of a fixed vocabulary whose script the text encoder did not know.
    """

    settings: Settings
    masks: bool
    classes: list[str]
    prompts: list[list[str]]
    identity: str
    text_identity: str
    learned: dict[str, list[float]]
    learned_width: int
    fixed_size: bool = False
    fixed_vocabulary: bool = False
    ignores_case: bool = False
    in_unknown_script: list[str] = []


def check_size(size: int) -> None:
    """Refuse an input size that the networks can't take."""
    if not 2 * STRIDE <= size <= MAX_SIZE or size % STRIDE:
        raise UserError(f"The input size is {size}. It must be a multiple of {STRIDE} from {2 * STRIDE} to {MAX_SIZE}.")
