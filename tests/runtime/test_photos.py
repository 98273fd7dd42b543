import numpy as np
import pytest
from PIL import Image

from convchain import ConvchainError
from convchain.artifact.preprocessing import Preprocessing
from convchain.runtime.photos import prepare, read_photo
from convchain.runtime.tvm_engine import TvmEngine
from convchain.system import processor
from tests.support import ROOT, before_a_gap

PIXELS = np.random.default_rng(0).integers(256, size=(23, 37, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
GREY_AS_RGB = np.dstack([GREY] * 3)
ORIENTATION = 0x0112
# What is stored, for each EXIF orientation, if the picture is to be seen as PIXELS.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.transpose(1, 0, 2),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(PIXELS, -1),
}


def palette_image():
    image = Image.fromarray(GREY).convert("P")
    image.putpalette(np.repeat(np.arange(256), 3).tolist())
    image.info["transparency"] = bytes(range(256))
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "want"),
    [
        *((f"rgb.{suffix}", Image.fromarray(PIXELS), PIXELS) for suffix in ("png", "bmp", "ppm", "tif")),
        ("rgba.png", Image.fromarray(np.dstack([PIXELS, GREY])), PIXELS),
        ("cmyk.tif", Image.fromarray(PIXELS).convert("CMYK"), PIXELS),
        ("grey.png", Image.fromarray(GREY), GREY_AS_RGB),
        ("grey_alpha.png", Image.fromarray(PIXELS[..., :2].copy()), GREY_AS_RGB),
        ("palette.png", palette_image(), GREY_AS_RGB),
        ("grey.gif", Image.fromarray(GREY), GREY_AS_RGB),
        ("bits.png", Image.fromarray(GREY > 127), (GREY_AS_RGB > 127) * 255),
        *((f"deep.{s}", Image.fromarray(GREY.astype("u2") * 257), GREY_AS_RGB) for s in ("png", "tif", "pgm")),
    ],
)
def test_each_kind_of_photo_gives_the_same_pixels(tmp_path, name, image, want):
    image.save(tmp_path / name)
    for photo in (tmp_path / name, str(tmp_path / name), image):
        np.testing.assert_array_equal(read_photo(photo), want)


def test_a_cmyk_jpeg_keeps_its_colour(tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK").save(tmp_path / "print.jpg", quality=100)
    np.testing.assert_allclose(read_photo(tmp_path / "print.jpg")[8, 8], (200, 30, 90), atol=2)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_rotated_photo_is_turned_upright(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    Image.fromarray(STORED[orientation].copy()).save(tmp_path / f"photo.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read_photo(tmp_path / f"photo.{suffix}"), PIXELS)


@pytest.mark.parametrize(
    ("array", "want"),
    [
        (GREY, GREY_AS_RGB),
        (GREY[..., None], GREY_AS_RGB),
        (np.dstack([PIXELS, GREY]), PIXELS),
        (PIXELS.astype("u2") * 257, PIXELS),
    ],
)
def test_arrays_are_photos_too(array, want):
    np.testing.assert_array_equal(read_photo(array), want)


@pytest.mark.parametrize(
    ("photo", "cause"),
    [
        (PIXELS / 255, "not float64"),
        (PIXELS.transpose(2, 0, 1), r"of \[3, 23, 37\]"),
        (PIXELS[:0], r"of \[0, 37, 3\]"),
        (None, "not NoneType"),
        (Image.fromarray(GREY.astype("f4")), "no known range"),
        (Image.fromarray(GREY.astype("i4")), "no known range"),
        ("missing.jpg", "No such file"),
        (__file__, "is not a photo"),
    ],
)
def test_what_is_no_photo_is_refused(photo, cause):
    with pytest.raises(ConvchainError, match=cause):
        read_photo(photo)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif", "ppm"])
def test_a_photo_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ConvchainError, match=f"cut.{suffix}"):
        read_photo(path)


def test_a_photo_of_absurd_size_is_refused_unread(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 100000 100000 255\n")
    with pytest.raises(ConvchainError, match="exceeds limit"):
        read_photo(tmp_path / "huge.ppm")


@pytest.fixture(scope="module", params=["numpy", "compiled"])
def resize(request):
    """The compiled one is that of GPU modules, and of CPU modules from before the C interface."""
    if request.param == "numpy":
        yield None
    elif processor.architecture() != "x86_64":
        pytest.skip("the module is for x86-64")
    else:
        engine = TvmEngine(ROOT / "tests/released/0.1.0/artifacts/tvm/model.so", threads=1)
        assert engine.resize
        yield engine.resize


def resized(pixels, height, width, position):
    """Linear resizing as a product with two matrices. `position(cells, old, new)` is where each cell samples."""
    down, across = (
        np.maximum(0, 1 - np.abs(position(np.arange(new), old, new).clip(0, old - 1)[:, None] - np.arange(old)))
        for old, new in zip(pixels.shape, (height, width), strict=False)
    )
    return down @ pixels.transpose(2, 0, 1) @ across.T


def corners_aligned(cells, old, new):
    return cells * (old - 1) / (new - 1)


def centres_aligned(cells, old, new):
    return (cells + 0.5) * old / new - 0.5


@pytest.mark.parametrize(("height", "width"), [(23, 37), (9, 17), (65, 33), (513, 129)])
@pytest.mark.parametrize(("sampling", "position"), [("darknet", corners_aligned), ("half_pixel", centres_aligned)])
def test_stretching(height, width, sampling, position, resize):
    planes, _ = prepare(before_a_gap(PIXELS), (3, height, width), Preprocessing(sampling=sampling), resize)
    np.testing.assert_allclose(planes, resized(PIXELS, height, width, position), atol=2e-3)


FRAME = before_a_gap(np.dstack([GREY, PIXELS]))
VIEWS = {
    "bgr": PIXELS[..., ::-1],
    "rgba": FRAME,
    "argb": FRAME[..., 1:],
    "abgr": FRAME[..., :0:-1],
    "bgra": FRAME[..., 2::-1],
    "crop": PIXELS[3:20, 5:30],
    "upside down": PIXELS[::-1],
    "mirrored": PIXELS[:, ::-1],
    "thinned": PIXELS[::2, ::3],
    "turned": PIXELS.transpose(1, 0, 2),
    "planar": np.asfortranarray(PIXELS),
    "grey": GREY.copy(),
    "one channel": FRAME[..., 3],
    "one colour": np.broadcast_to(PIXELS[0, 0], (5, 7, 3)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_an_array_may_lie_in_memory_in_any_way(view, resize):
    pixels = read_photo(view)
    planes, _ = prepare(pixels, (3, 16, 19), Preprocessing(), resize)
    np.testing.assert_allclose(planes, resized(pixels, 16, 19, centres_aligned), atol=2e-3)
    grey, _ = prepare(pixels, (1, 16, 19), Preprocessing(), resize)
    np.testing.assert_allclose(grey[0], planes.transpose(1, 2, 0) @ [0.299, 0.587, 0.114], atol=0.51)


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., ::-1].copy()[..., ::-1]])
def test_channel_order_mean_and_scale(pixels, resize):
    how = Preprocessing(channel_order="bgr", mean=(1, 2, 3), scale=(0.5, 1, 2))
    planes, _ = prepare(pixels, (3, 23, 37), how, resize)
    np.testing.assert_array_equal(planes.transpose(1, 2, 0), (PIXELS[..., ::-1] - np.array([1, 2, 3])) * [0.5, 1, 2])


def test_a_letterbox_has_grey_bars_and_maps_back(resize):
    planes, placement = prepare(PIXELS[:16, :32], (3, 32, 32), Preprocessing(fit="letterbox"), resize)
    np.testing.assert_array_equal(planes[:, 8:24].transpose(1, 2, 0), PIXELS[:16, :32])
    assert (planes[:, :8] == 127.5).all() and (planes[:, 24:] == 127.5).all()
    np.testing.assert_array_equal(placement.onto_photo(np.array([0, 0.25, 1, 0.75])), [0, 0, 1, 1])


def test_a_letterbox_is_rounded_and_filled_as_ultralytics_does_it(resize):
    """37x23 becomes 32x19.9, and of the 11 rows that are left, 5 go above."""
    how = Preprocessing("letterbox", letterbox_grey=114)
    planes, placement = prepare(np.zeros_like(PIXELS), (3, 31, 32), how, resize)
    assert planes[0, :, 0].tolist() == [114] * 5 + [0] * 20 + [114] * 6
    np.testing.assert_allclose(placement.onto_photo(np.array([0, 5 / 31, 1, 25 / 31])), [0, 0, 1, 1], atol=1e-6)


def test_antialiasing_resizes_and_crops_as_torchvision_does(resize):
    """37x23 becomes 19.3x12, and the margin of 3.5 is rounded to 4."""
    planes, _ = prepare(PIXELS, (3, 12, 12), Preprocessing("crop", "antialias"), resize)
    want = np.asarray(Image.fromarray(PIXELS).resize((19, 12), Image.Resampling.BILINEAR))[:, 4:16]
    np.testing.assert_array_equal(planes.transpose(1, 2, 0), want)


def test_a_flaw_in_another_tag_does_not_stop_the_rotation(tmp_path):
    exif = Image.Exif()
    exif.update({271: "make", ORIENTATION: 6})
    spoilt = exif.tobytes().replace(b"\1\x0f\0\2", b"\1\0\0\2")  # the text is now the image's width
    Image.fromarray(STORED[6].copy()).save(tmp_path / "a.png", exif=spoilt)
    np.testing.assert_array_equal(read_photo(tmp_path / "a.png"), PIXELS)


def test_a_crop_takes_the_middle(resize):
    planes, _ = prepare(PIXELS[:16, :32], (3, 16, 16), Preprocessing(fit="crop"), resize)
    np.testing.assert_array_equal(planes.transpose(1, 2, 0), PIXELS[:16, 8:24])


@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (500, 1)])
@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
def test_a_sliver_of_a_photo(shape, fit, resize):
    planes, _ = prepare(np.full((*shape, 3), 200, np.uint8), (3, 16, 16), Preprocessing(fit=fit), resize)
    assert planes.max() == pytest.approx(200)
