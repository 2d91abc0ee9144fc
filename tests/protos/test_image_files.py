"""Pictures as people have them are read as a person sees them, and a bad file is refused at little cost."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from quantmesh import QuantmeshError
from quantmesh_protos import image_files, limits
from tests.support.vision import file_of, picture

# These are four flat quarters, which a lossy format keeps too.
COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [120, 120, 120]]], np.uint8)
UPRIGHT = COLOURS.repeat(32, axis=0).repeat(48, axis=1)
GREY = UPRIGHT[..., 0]
# For each of EXIF's orientations, this gives the pixels that a camera stores.
STORED = {
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def assert_reads_as(file, expected):
    assert image_files.read_size(file) == (expected.shape[1], expected.shape[0])
    pixels = np.asarray(image_files.read_rgb(file), int)
    assert np.abs(pixels - np.atleast_3d(expected))[8::16, 8::16].max() <= 3


def png(width, height, depth, colour_type, rows):
    """Writes a file by the format's definition, since Pillow writes neither 16 bits of colour nor a false size."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + bytes(row) for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_reads_as(file_of(Image.fromarray(STORED[orientation]), kind, exif=exif, quality=95), UPRIGHT)


def test_palettes_grey_cmyk_and_16_bits():
    image = Image.fromarray(UPRIGHT)
    assert_reads_as(file_of(image.quantize(4)), UPRIGHT)
    assert_reads_as(file_of(image.quantize(4), "GIF"), UPRIGHT)
    assert_reads_as(file_of(image.convert("CMYK"), "JPEG", quality=95), UPRIGHT)
    assert_reads_as(file_of(image, "JPEG", progressive=True, quality=95), UPRIGHT)
    assert_reads_as(file_of(Image.fromarray(GREY), "JPEG"), GREY)
    assert_reads_as(file_of(Image.fromarray(GREY > 100)), (GREY > 100) * 255)
    for colour_type, pixels in [(0, GREY), (2, UPRIGHT)]:
        assert_reads_as(png(96, 64, 16, colour_type, (pixels.astype(int) * 257).astype(">u2")), pixels)


def test_white_lies_behind_what_is_transparent():
    alpha = GREY[..., None]
    on_white = (UPRIGHT * (alpha / 255) + 255 - alpha).round()
    for kind in ("PNG", "WEBP"):
        assert_reads_as(file_of(Image.fromarray(np.dstack([UPRIGHT, GREY])), kind, lossless=True), on_white)
    assert_reads_as(file_of(Image.fromarray(np.dstack([GREY * 0, GREY]))), 255 - GREY)

    without_red = np.where(alpha == 200, 255, UPRIGHT)
    palette = Image.fromarray(UPRIGHT).quantize(4)
    assert_reads_as(file_of(palette, transparency=palette.getpixel((0, 0))), without_red)
    assert_reads_as(file_of(Image.fromarray(UPRIGHT), transparency=(200, 30, 30)), without_red)


def test_an_image_in_memory_is_turned_only_once():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    opened = Image.open(io.BytesIO(file_of(Image.fromarray(STORED[6]), "JPEG", exif=exif, quality=95)))
    assert_reads_as(image_files.to_png(opened), UPRIGHT)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(kind):
    file = file_of(picture(200, 200), kind)
    for length in (0, 10, 100, len(file) // 2):
        with pytest.raises(QuantmeshError, match="damaged"):
            image_files.check_pixels(file[:length])


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS"])
def test_other_formats_are_refused(kind):
    with pytest.raises(QuantmeshError, match="no PNG, JPEG, WebP or GIF"):
        image_files.read_size(file_of(picture(20, 20), kind))


def test_huge_images_are_refused_under_a_cap_on_memory(tmp_path):
    side = int(limits.IMAGE_PIXELS**0.5) + 1
    blank = Image.new("1", (12_000, 12_000))
    files = [
        png(side, side, 1, 0, [bytes(side // 8 + 1)] * side),
        png(2**31 - 1, 2**31 - 1, 8, 6, []),
        png(limits.IMAGE_SIDE + 1, 1, 8, 0, []),
        file_of(blank, "JPEG"),
        file_of(blank, "WEBP", lossless=True, method=0),
    ]
    for index, file in enumerate(files):
        (tmp_path / str(index)).write_bytes(file)
    program = """if True:
        import pathlib, resource, psutil
        from quantmesh_protos import errors, image_files
        room = psutil.Process().memory_info().vms + (48 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        for path in pathlib.Path().iterdir():
            try:
                image_files.check_pixels(path.read_bytes())
            except errors.InvalidArgumentError as error:
                print(error)"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    # The reader of WebP reserves addresses for the pixels before it tells their count, and the cap denies it those.
    assert done.stdout.count("\n") == len(files)
    assert done.stdout.count("scale it down") >= len(files) - 1
