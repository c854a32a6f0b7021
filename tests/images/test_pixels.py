"""Any kind of image gives what Pillow and torchvision give, or a `SampleError`."""

import struct
import zlib

import numpy as np
import pytest
import shardfeed
import torch
from formats import read, write
from pictures import by_pillow, difference, noise, photograph, photographs, saved
from PIL import Image, ImageDraw
from torchvision import transforms


def png(width, height, depth, colour, rows, interlace=0, more=()):
    """Of a kind that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [b"IHDR" + header, *more, b"IDAT" + data, b"IEND"]
    sized = (
        struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(sized)


def deep(colour, channels, most=65536, more=()):
    levels = np.random.default_rng(0).integers(0, most, (40, 50, channels)).astype(">u2")
    return png(50, 40, 16, colour, [row.tobytes() for row in levels], more=more)


def with_alpha(mode):
    image = photograph().convert(mode)
    image.putalpha(noise().convert("L"))
    return image


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(photograph(), exif=exif)


def page():
    """Sharp edges and pure colours, where shortcuts in decoding would show."""
    image = Image.new("RGB", (900, 700), "white")
    for line in range(70):
        fill = ["black", "red", "blue"][line % 3]
        ImageDraw.Draw(image).text((0, 10 * line), "The quick brown fox jumps. " * 9, fill=fill)
    return image


def with_strays(data):
    place = data.index(b"\xff\xdb")
    return data[:place] + b"stray bytes" + data[place:] + b"and a trailer"


KINDS = {
    "jpeg 4:2:0": lambda: saved(photograph(), quality=96),
    "jpeg 4:2:2": lambda: saved(photograph(), subsampling=1, optimize=True),
    "jpeg 4:4:4": lambda: saved(photograph(), subsampling=0, quality=100),
    "jpeg of low quality": lambda: saved(photograph(), quality=3),
    "jpeg of noise": lambda: saved(noise(), quality=95),
    "jpeg of text": lambda: saved(page()),
    "jpeg of one pixel": lambda: saved(noise((1, 1))),
    "jpeg of a few pixels": lambda: saved(noise((4, 5))),
    "jpeg with restarts": lambda: saved(photograph(), restart_marker_blocks=3),
    "jpeg with stray bytes": lambda: with_strays(saved(photograph())),
    "jpeg with an orientation": turned,
    "jpeg in grey": lambda: saved(photograph().convert("L")),
    "jpeg in RGB": lambda: saved(photograph(), keep_rgb=True),
    "jpeg in CMYK": lambda: saved(Image.merge("CMYK", with_alpha("RGB").split())),
    "jpeg with a second picture": lambda: saved(
        photograph(), "MPO", save_all=True, append_images=[noise()]
    ),
    "progressive": lambda: saved(photograph(), progressive=True),
    "progressive noise": lambda: saved(noise(), progressive=True),
    "progressive in grey": lambda: saved(photograph().convert("L"), progressive=True),
    "progressive with stray bytes": lambda: with_strays(saved(photograph(), progressive=True)),
    "png": lambda: saved(photograph(), "PNG"),
    "png of one bit": lambda: saved(photograph().convert("1"), "PNG"),
    "png with a palette": lambda: saved(photograph().quantize(16), "PNG", transparency=3),
    "png with alpha": lambda: saved(with_alpha("RGB"), "PNG"),
    "png in grey with alpha": lambda: saved(with_alpha("L"), "PNG"),
    "png of 16 bits": lambda: deep(2, 3),
    "png of 16 bits with alpha": lambda: deep(6, 4),
    "png of 16 bits in grey": lambda: deep(0, 1, 600),
    "png of 16 bits in grey with a clear level": lambda: deep(0, 1, 600, [b"tRNS\0\7"]),
    "png of 16 bits in grey with alpha": lambda: deep(4, 2),
    "png that is animated": lambda: saved(
        photograph(), "PNG", save_all=True, append_images=[noise()]
    ),
    "webp": lambda: saved(photograph(), "WEBP"),
    "webp of noise": lambda: saved(noise(), "WEBP"),
    "webp that is lossless": lambda: saved(photograph(), "WEBP", lossless=True),
    "webp with alpha": lambda: saved(with_alpha("RGB"), "WEBP"),
    "webp that is animated": lambda: saved(
        photograph(), "WEBP", save_all=True, append_images=[noise()]
    ),
}
STEPS = [
    ({}, []),
    ({"size": 64}, [transforms.Resize(64), transforms.CenterCrop(64)]),
    ({"size": 224, "resize": 256}, [transforms.Resize(256), transforms.CenterCrop(224)]),
    ({"size": [20, 31], "resize": 36}, [transforms.Resize(36), transforms.CenterCrop([20, 31])]),
    ({"size": [50, 30], "crop": "none"}, [transforms.Resize([50, 30])]),
]


@pytest.mark.parametrize("kind", KINDS)
def test_pixels_are_within_a_level_of_pillows(kind, tmp_path):
    # The name says nothing of the contents.
    path = write(tmp_path / "a.JPEG", data := KINDS[kind]())
    for image, steps in STEPS:
        expected = transforms.Compose(steps)(by_pillow(data))
        assert difference(shardfeed.Files(path, image=image)[0]["image"], expected) < 1, image


def test_real_photographs_are_within_a_level_of_pillows():
    paths = photographs()[2::4]
    batch = read(shardfeed.Files(paths), image={"size": 224, "resize": 256}, workers=2)
    for tensor, path in zip(batch["image"], paths, strict=True):
        expected = transforms.Compose(STEPS[2][1])(by_pillow(path.read_bytes()))
        assert difference(tensor, expected) < 1, path


def test_mean_and_std_normalise_as_torchvision_does(tmp_path):
    path, mean, std = (
        write(tmp_path / "a.png", saved(noise(), "PNG")),
        (0.4, 0.5, 0.6),
        (0.2, 0.3, 1),
    )
    tensor = shardfeed.Files(path, image={"mean": np.array(mean), "std": std})[0]["image"]
    torch.testing.assert_close(
        tensor, transforms.Normalize(mean, std)(transforms.ToTensor()(noise()))
    )


def crops(tmp_path, size, count, **options):
    """The box of each crop, and whether it is flipped. Its pixels tell their own places."""
    x, y = np.meshgrid(*(np.arange(side, dtype=np.uint8) for side in size))
    path = write(tmp_path / "a.png", saved(Image.fromarray(np.dstack([x, y, x])), "PNG"))
    image = {"size": [512, 512], "crop": "random", "flip": True, **options}

    def box(sample):
        (left, right), (top, bottom) = (
            sample["image"][0, 0, [0, -1]],
            sample["image"][1, [0, -1], 0],
        )
        left, right, top, bottom = map(int, (left, right, top, bottom))
        return np.array(
            [top, min(left, right), bottom - top + 1, abs(right - left) + 1, left > right]
        )

    files = shardfeed.Files([path] * count, image=image, transform=box)
    with shardfeed.load(files, batch_size=20, workers=2, output="numpy") as loader:
        return np.concatenate(list(loader))


def distance(one, other):
    """That of Kolmogorov and Smirnov."""
    points = np.concatenate([one, other])
    shares = [np.searchsorted(np.sort(it), points, "right") / len(it) for it in (one, other)]
    return np.abs(shares[0] - shares[1]).max()


@pytest.mark.parametrize(
    ("size", "options"),
    [((200, 150), {}), ((30, 250), {}), ((99, 99), {"scale": (0.5, 0.7), "ratio": (1, 3)})],
)
def test_crops_are_distributed_as_random_resized_crops(size, options, tmp_path):
    ours, usual = crops(tmp_path, size, 1000, **options), transforms.RandomResizedCrop(1, **options)
    torch.manual_seed(0)
    draw = usual.get_params, Image.new("L", size), usual.scale, usual.ratio
    theirs = np.array([draw[0](*draw[1:]) for _ in range(4000)])
    for own, its in zip(
        *((top, left, h * w, w / h) for top, left, h, w in (ours[:, :4].T, theirs.T)), strict=True
    ):
        # Equal distributions stay below this in 999 of 1,000 draws.
        assert distance(own, its) < 0.069
    assert 0.45 < ours[:, 4].mean() < 0.55


def test_a_random_crop_of_a_jpeg_is_that_of_the_same_pixels_in_a_png(tmp_path):
    jpeg = write(tmp_path / "a.jpg", data := saved(photograph((500, 375)), quality=96))
    lossless = write(tmp_path / "a.png", saved(by_pillow(data), "PNG"))
    image = {"size": 224, "crop": "random", "flip": True}
    one, other = (read(shardfeed.Files([it] * 32), image=image)["image"] for it in (jpeg, lossless))
    assert (one.int() - other.int()).abs().amax() <= 3
    assert len({tensor.numpy().tobytes() for tensor in one}) == 32


def cut(data, share=0.9):
    return data[: int(len(data) * share)]


def corrupt(data):
    middle = len(data) // 2
    return data[:middle] + b"\xff\x00" * 40 + data[middle + 80 :]


BAD = {
    "a cut jpeg": (lambda: cut(saved(photograph())), "truncated"),
    "a cut progressive jpeg": (lambda: cut(saved(photograph(), progressive=True)), "truncated"),
    "a cut png": (lambda: cut(saved(photograph(), "PNG")), "truncated"),
    "a cut webp": (lambda: cut(saved(photograph(), "WEBP")), "truncated"),
    "a cut jpeg with an end": (lambda: cut(saved(photograph()), 0.5) + b"\xff\xd9", "damaged"),
    "a corrupt jpeg": (lambda: corrupt(saved(photograph())), "damaged"),
    "a corrupt progressive jpeg": (
        lambda: corrupt(saved(photograph(), progressive=True)),
        "damaged",
    ),
    "a corrupt png": (lambda: corrupt(saved(photograph(), "PNG")), "damaged"),
    "a huge png": (lambda: png(20_000, 9000, 8, 2, []), "20000 by 9000 pixels, which is above"),
    "a gif": (lambda: saved(photograph(), "GIF"), "it is a GIF image"),
    "a web page": (lambda: b"<html>Not found", "no image of a known kind"),
    "nothing": (lambda: b"", "it is empty"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_image_is_a_sample_error_with_its_file_that_can_be_skipped(kind, tmp_path):
    make, cause = BAD[kind]
    for name, data in ("a", saved(noise())), ("b", make()), ("c", saved(noise())):
        write(tmp_path / name / "0.jpg", data)
    for image in {}, {"size": 16}:
        with pytest.raises(shardfeed.SampleError, match=cause) as raised:
            read(tmp_path, image=image)
        assert (raised.value.sample, raised.value.file) == (1, str(tmp_path / "b/0.jpg"))
        assert read(tmp_path, image=image, on_error="skip")["label"].tolist() == [0, 2]
    with pytest.raises(shardfeed.SampleError, match=rf"b/0\.jpg.*{cause}"):
        shardfeed.Files(tmp_path, image={})[1]
