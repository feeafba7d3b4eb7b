import numpy as np
import pytest
from PIL import Image

SAVED_AS = [("RGB", "jpg"), ("RGBA", "png"), ("P", "gif"), ("L", "bmp"), ("CMYK", "jpeg")]


def write_photos(root, count, seed):
    """Noisy stripes, lying or standing. Every third is stored on its side, with an EXIF tag."""
    rng = np.random.default_rng(seed)
    for label in ("lying", "standing up"):
        (root / label).mkdir(parents=True)
        for number in range(count):
            height, width = rng.integers(70, 140, 2)
            rows, columns = np.mgrid[:height, :width]
            wave = np.sin((rows if label == "lying" else columns) / 4 + rng.uniform(0, 6))
            pixels = 128 + 70 * wave[..., None] + rng.normal(0, 15, (height, width, 3))
            image, exif = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), Image.Exif()
            if number % 3:
                mode, suffix = SAVED_AS[number % len(SAVED_AS)]
                image.convert(mode).save(root / label / f"{number}.{suffix}")
            else:
                exif[0x0112] = 6
                image.rotate(90, expand=True).save(root / label / f"{number}.JPG", exif=exif)
    return root


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = write_photos(tmp_path_factory.mktemp("photos") / "my photos; it's $HOME", 20, seed=0)
    (root / "lying/broken.jpg").write_bytes((root / "lying/0.JPG").read_bytes()[:300])
    (root / "lying/notes\x1b[31m.txt").write_text("stray")
    return root


@pytest.fixture(scope="session")
def new_photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("new"), 6, seed=1)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALYARD_DATA", str(tmp_path / "cache"))
