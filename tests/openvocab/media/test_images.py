import io
import struct

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from openvocab.media.images import UnreadableImage, as_bgr, image_size, read_image
from openvocab.media.sources import find_sources

BGR = np.full((48, 64, 3), 40, np.uint8)
BGR[:16, :32], BGR[32:, 48:] = (30, 30, 220), (255, 200, 10)
RGB = BGR[..., ::-1]
STORED = {1: RGB, 2: RGB[:, ::-1], 3: RGB[::-1, ::-1], 6: np.rot90(RGB), 8: np.rot90(RGB, -1)}  # by EXIF's definition


def assert_shows(image, expected=BGR, tolerance=4):
    assert (image.shape, image.dtype) == (expected.shape, np.uint8)
    assert np.abs(image.astype(int) - expected).mean() < tolerance


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
def test_every_format_is_read_upright(tmp_path, suffix, orientation):
    pillow_heif.register_heif_opener()
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[274] = orientation
    Image.fromarray(STORED[orientation]).save(path, exif=exif.tobytes(), **{} if suffix == "tif" else {"quality": 95})
    (source,) = find_sources([str(tmp_path)])
    assert_shows(*source.frames())
    assert_shows(as_bgr(Image.open(path)))
    assert image_size(path) == (64, 48)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_and_nothing_more(tmp_path, options):
    file, path = io.BytesIO(), tmp_path / "a.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)).save(file, "JPEG", **options)
    path.write_bytes(file.getvalue()[:-2])
    assert_shows(read_image(path), np.asarray(Image.open(file))[..., ::-1], tolerance=1)
    for cut in (30, 200, 900):
        path.write_bytes(file.getvalue()[:-cut])
        with pytest.raises(UnreadableImage, match="damaged"):
            read_image(path)


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(
    ("suffix", "dtype", "scale"),
    [
        *[("png", np.uint16, scale) for scale in (1, 4, 16, 64, 257)],
        *[("tif", dtype, 16) for dtype in (np.uint16, np.int16, np.int32)],
        *[("tif", dtype, scale) for dtype in (np.float32, np.float64) for scale in (1 / 255, 1)],
    ],
)
def test_deep_and_float_images(tmp_path, suffix, dtype, scale, grey):
    pixels = BGR[..., [0, 0, 0]] if grey else BGR
    deep, path = (pixels.astype(float) * scale).astype(dtype), tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), deep[..., 0] if grey else deep, [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == "tif" else [])
    assert_shows(read_image(path), pixels, tolerance=1)
    assert image_size(path) == (64, 48)
    if dtype == np.uint16:
        assert_shows(as_bgr(deep), pixels, tolerance=1)
    if grey and dtype != np.float64:
        assert_shows(as_bgr(Image.open(path)), pixels, tolerance=1)


def test_a_valid_file_that_we_cannot_read_is_not_called_damaged(tmp_path):
    tags = {256: 2, 257: 2, 258: 8, 259: 1, 262: 1, 273: 122, 277: 8, 278: 2, 279: 32}  # 2x2, with 8 bands
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    (tmp_path / "bands.tif").write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4 + 32))
    Image.fromarray(RGB).save(tmp_path / "a.tga")
    for name, message in {"bands.tif": "a kind of TIFF", "a.tga": "not in a format that we read"}.items():
        with pytest.raises(UnreadableImage, match=message):
            read_image(tmp_path / name)


def test_linked_folders_are_read_and_the_rest_is_counted(tmp_path, stored, cli):
    folder, linked = tmp_path / "in", tmp_path / "elsewhere"
    folder.mkdir(), linked.mkdir()
    (folder / "link").symlink_to(linked), (linked / "loop").symlink_to(folder)
    Image.fromarray(RGB).save(linked / "a.png")
    Image.fromarray(RGB).save(folder / "b.tif", save_all=True, append_images=[Image.fromarray(RGB)] * 2)
    for name in ("a.cr2", "b.CR2", "._b.jpg"):
        (folder / name).touch()
    status, output, errors = cli("predict", stored / "export.onnx", folder)
    assert (status, len(output.splitlines())) == (0, 2)
    for count in ("2 .cr2", "1 hidden", "2 of its 3 pages"):
        assert count in errors
