import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from ampkit.io import images, read_array
from ampkit.io.lazy import LazyArray
from ampkit.io.orientation import read_signals
from ampkit.io.reading import read_image_stack

RAMP = np.arange(12, dtype=np.uint8).reshape(3, 4) * 20
COLOR = np.stack([RAMP, RAMP[::-1], 255 - RAMP], -1)
DEEP_COLOR = COLOR.astype(np.uint16) + 1000


def assert_reads(path, expected, tolerance=1e-6):
    np.testing.assert_allclose(read_array(path), expected, atol=tolerance)
    assert read_array(path).shape == np.shape(expected)


def test_read_array_keeps_16_bit_color(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(DEEP_COLOR))
    (tmp_path / "a.ppm").write_bytes(b"P6 4 3 65535\n" + DEEP_COLOR.astype(">u2").tobytes())
    tifffile.imwrite(tmp_path / "a.tif", DEEP_COLOR.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    for name in ("a.png", "a.ppm", "a.tif"):
        assert_reads(tmp_path / name, DEEP_COLOR / 65535)


def test_read_array_scales_by_declared_depth(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 4 3 4095\n" + RAMP.astype(">u2").tobytes())
    tifffile.imwrite(tmp_path / "a.tif", RAMP.astype(np.uint16), bitspersample=12)
    for name in ("a.pgm", "a.tif"):
        assert_reads(tmp_path / name, RAMP / 4095)
    for name in ("b.png", "b.tif", "b.bmp"):
        Image.fromarray(RAMP > 100).save(tmp_path / name)
        assert_reads(tmp_path / name, RAMP > 100)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.tif", "P", {}),
        ("a.tif", "CMYK", {}),
        ("a.tif", "YCbCr", {}),
        ("a.tif", "LAB", {}),
        ("a.tif", "RGB", {"compression": "tiff_lzw"}),
        ("a.tif", "RGB", {"compression": "packbits"}),
        ("a.tif", "YCbCr", {"compression": "jpeg", "quality": 100}),
        ("a.png", "P", {}),
        ("a.jpg", "CMYK", {"quality": 100}),
        ("a.webp", "RGB", {"lossless": True}),
    ],
)
def test_read_array_converts_color_space(name, mode, options, tmp_path):
    Image.fromarray(COLOR).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, **options)
    assert_reads(tmp_path / name, COLOR / 255, 0.1 if mode == "LAB" else 0.02)  # 8-bit Lab is coarse.


def test_read_array_inverts_min_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", 255 - RAMP, photometric="miniswhite")
    assert_reads(tmp_path / "a.tif", RAMP / 255)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "mode"), [("a.tif", "RGB"), ("a.tif", "YCbCr"), ("a.png", "RGB")])
def test_read_array_applies_orientation(orientation, name, mode, tmp_path):
    image = Image.fromarray(COLOR)
    image.getexif()[0x0112] = orientation
    image.convert(mode).save(tmp_path / name, exif=image.getexif())
    assert_reads(tmp_path / name, np.asarray(ImageOps.exif_transpose(image)) / 255, 0.02)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_read_array_composites_over_white(name, tmp_path):
    Image.fromarray(np.dstack([COLOR, RAMP])).save(tmp_path / name, lossless=True)
    alpha = RAMP[..., None] / 255
    assert_reads(tmp_path / name, alpha * COLOR / 255 + 1 - alpha)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_array_honors_transparent_color(dtype, tmp_path):
    Image.fromarray(RAMP.astype(dtype)).save(tmp_path / "a.png", transparency=20)
    assert_reads(tmp_path / "a.png", np.where(RAMP == 20, 1, RAMP / np.iinfo(dtype).max))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.float32, np.float64])
def test_read_array_keeps_wide_samples(dtype, tmp_path):
    values = (RAMP * np.float64(1e6) + 1.25).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values)
    np.testing.assert_array_equal(read_array(tmp_path / "a.tif"), values)


@pytest.mark.parametrize("writer", ["pillow", "imagej"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_read_signals_takes_tiff_pages_as_stack(writer, is_streamed, tmp_path, monkeypatch):
    stack, path = COLOR.transpose(2, 0, 1), tmp_path / "a.tif"
    if writer == "pillow":
        Image.fromarray(stack[0]).save(path, save_all=True, append_images=list(map(Image.fromarray, stack[1:])))
    else:
        tifffile.imwrite(path, stack, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    if is_streamed:
        monkeypatch.setattr(images, "MIN_STREAMED_STACK_BYTES", 0)
    batch = read_signals(path)
    assert (batch.single, batch.channel_axis, isinstance(batch.rows, LazyArray)) == (False, None, is_streamed)
    np.testing.assert_allclose(batch.rows[1:], stack[1:] / 255, atol=1e-6)
    assert_reads(path, stack / 255)


def test_read_array_rejects_truncated_stack(tmp_path):
    pages = [Image.fromarray(RAMP)] * 5
    pages[0].save(path := tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[3].offset
    path.write_bytes(path.read_bytes()[:offset])
    with pytest.raises(ValueError, match="truncated"):
        read_array(path)


def test_read_array_stacks_directory_in_natural_order(tmp_path):
    Image.fromarray(np.dstack([RAMP // 2] * 3 + [RAMP * 0 + 255])).save(tmp_path / "10.png")
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(tmp_path / "2.PNG")
    Image.fromarray(RAMP).save(tmp_path / "1.tif")
    assert_reads(tmp_path, np.stack([RAMP, RAMP, RAMP // 2]) / 255)
    Image.fromarray(RAMP.T).save(tmp_path / "11.png")
    with pytest.raises(ValueError, match=r"differ in size.*11\.png"):
        read_array(tmp_path)


def test_read_array_reads_tiff_series(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for index, compression in enumerate([None, "zlib", None]):
            file.write(RAMP + np.uint8(index), compression=compression, metadata=None)
    assert_reads(path, np.stack([RAMP, RAMP + 1, RAMP + 2]) / 255)
    tifffile.imwrite(path, RAMP.T, append=True, metadata=None)
    with pytest.raises(ValueError, match=r"choose one, as in .*a\.tif:series0"):
        read_array(path)
    assert_reads(f"{path}:series2", RAMP.T / 255)


@pytest.mark.parametrize("is_opacity", [False, True])
def test_read_array_takes_fourth_plane_for_opacity_only_if_it_is_mostly_opaque(is_opacity, tmp_path):
    alpha = np.where(RAMP > 40, 65535, 0) if is_opacity else np.where(RAMP > 200, 65535, RAMP.astype(int))
    values = np.dstack([DEEP_COLOR, alpha]).astype(np.uint16)
    tifffile.imwrite(path := tmp_path / "a.tif", values, photometric="rgb")
    assert_reads(path, np.where(RAMP[..., None] > 40, DEEP_COLOR / 65535, 1) if is_opacity else values / 65535)


@pytest.mark.parametrize("color", [0, 255])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_mask_on_transparent_layer_marks_painted_pixels(color, name, tmp_path):
    is_painted = RAMP > 150
    Image.fromarray(np.dstack([np.full_like(COLOR, color), is_painted * np.uint8(90)])).save(tmp_path / name)
    np.testing.assert_array_equal(read_image_stack(tmp_path / name, images.convert_to_mask).planes, [is_painted])


def test_read_array_rejects_imagej_stack_with_missing_planes(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((9, 20, 20), "u2"), imagej=True, truncate=True)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match="truncated"):
        read_array(path)
