"""The headers of TIFF files whose pixels Pillow has no mode for, such as RGB floats or many bands."""

from PIL import ExifTags, TiffImagePlugin


class TiffHeader(TiffImagePlugin.TiffImageFile):
    """A TIFF's upright size and its pages, without its pixels, which are left to OpenCV."""

    def _setup(self) -> None:
        tags = self.tag_v2
        size = int(tags.get(TiffImagePlugin.IMAGEWIDTH, 0)), int(tags.get(TiffImagePlugin.IMAGELENGTH, 0))
        self._size = size[::-1] if tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else size
        self._tile_size, self._mode, self.tile = size, "F", []
