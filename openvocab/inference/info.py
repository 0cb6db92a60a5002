"""What the inference path needs to know about a model, whichever backend runs it."""

from typing import Annotated, Literal, get_args

import msgspec

from openvocab.errors import UserError

STRIDE = 32
MAX_SIZE = 4096
MAX_STATIC_BATCH = 64

Resize = Literal["letterbox", "stretch", "pad"]
Score = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Settings(msgspec.Struct, frozen=True):
    """A model's preprocessing and postprocessing.

    input_size: the long side that images are scaled to.
    square: whether evaluation pads images to the full square, or only to the stride as prediction does.
        "unless_learned" is the stride for data that has a learned prompt, if no protocol is named.
    nms_iou: a box that overlaps a better one of its class by more is dropped.
    score_thr: prediction's default.
    resize: "letterbox" centres the scaled image on grey. The others always give the full square: "stretch" scales
        each side to it, and "pad" adds black at the bottom and the right.
    stride: what the input's sides must be multiples of.
    teacher_thresholds: as the teacher of `label`, the least confidence of a box, and the defaults of `--region-thr`
        and `--image-thr`.
    antialias: whether "letterbox" shrinks an image by averaging over areas, or else bilinearly.
    """

    input_size: int = 640
    square: bool | Literal["unless_learned"] = True
    nms_iou: float = 0.7
    score_thr: float = 0.25
    resize: Resize = "letterbox"
    stride: int = STRIDE
    teacher_thresholds: tuple[float, float, float] = (0.1, 0.3, 0.3)
    antialias: bool = True

    def __post_init__(self) -> None:
        if self.resize not in get_args(Resize):
            raise UserError(f"The model's `resize` is {self.resize!r}. Give one of {', '.join(get_args(Resize))}.")
        if self.stride < 1:
            raise UserError(f"The model's `stride` is {self.stride}. It must be at least 1.")
        check_size(self.input_size, self.stride)

    @property
    def is_always_square(self) -> bool:
        """Whether every image becomes the full square, so that a graph of one shape serves for all."""
        return self.resize != "letterbox"


class StaticLayout(msgspec.Struct, frozen=True):
    """The input and the outputs of an export whose shapes are all fixed.

    batch: the number of images that it takes.
    raw: whether it takes (B, 3, H, W) floats and gives every place's scores, for runtimes without a top-k.
    """

    batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_STATIC_BATCH)] = 1
    raw: bool = False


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
    static: the layout of a static export, or None for any other model.
    class_thresholds: the default score thresholds of some of `classes`, by name. Others have that of `settings`.
    stored_embeddings: the text embeddings that the model holds for some prompts, in place of the text encoder's.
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
    static: StaticLayout | None = None
    class_thresholds: dict[str, Score] = {}
    stored_embeddings: dict[str, list[float]] = {}


def check_size(size: int, stride: int = STRIDE) -> None:
    """Refuse an input size that the networks can't take."""
    if not 2 * stride <= size <= MAX_SIZE or size % stride:
        raise UserError(f"The input size is {size}. It must be a multiple of {stride} from {2 * stride} to {MAX_SIZE}.")
