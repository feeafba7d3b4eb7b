"""Each downloaded data set, from small made-up files in its real format, served on loopback."""

import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import pickle
import struct
import tarfile
import threading

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image

from harness import free_port
from trialyard.core.errors import TrialyardError
from trialyard.data import cache as data_cache
from trialyard.data import download, load


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def site(tmp_path):
    folder = tmp_path / "site"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}/"
        yield server
        server.shutdown()


@pytest.fixture
def publish(site, cache, monkeypatch):
    """Serve `files` in the place of a source's own."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish(constant, files, **changes):
        source = getattr(download, constant)
        assert files.keys() == source.md5.keys()
        for name, content in files.items():
            (site.folder / name).write_bytes(content)
        checksums = {name: md5(content) for name, content in files.items()}
        changes = {"url": site.url, "md5": checksums, "package_folder": None, **changes}
        monkeypatch.setattr(download, constant, dataclasses.replace(source, **changes))

    return publish


PIXELS = np.random.RandomState(0).randint(0, 256, (30, 28, 28), np.uint8)
LABELS = np.arange(30, dtype=np.uint8) % 10


def idx_files():
    def idx(array):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        return gzip.compress(header + array.tobytes(), mtime=0)

    return {
        "train-images-idx3-ubyte.gz": idx(PIXELS[:20]),
        "train-labels-idx1-ubyte.gz": idx(LABELS[:20]),
        "t10k-images-idx3-ubyte.gz": idx(PIXELS[20:]),
        "t10k-labels-idx1-ubyte.gz": idx(LABELS[20:]),
    }


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def tar_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "constant"), [("mnist", "MNIST"), ("fashion-mnist", "FASHION_MNIST")]
)
def test_idx_files_are_downloaded_once(publish, site, cache, capsys, name, constant):
    publish(constant, idx_files())
    data = load(name)
    assert "100%" in capsys.readouterr().err
    assert torch.equal(data.validation.inputs[:, 0], torch.tensor(PIXELS[18:20]))
    assert data.test.targets.tolist() == LABELS[20:].tolist()
    for file in [*site.folder.iterdir(), cache / f"v1/{name}.pt"]:
        file.unlink()
    assert len(load(name).train) == 18


def test_a_system_package_is_verified_by_its_unpacked_bytes(publish, site, tmp_path):
    unpacked = {name: gzip.decompress(content) for name, content in idx_files().items()}
    for name, content in unpacked.items():
        (tmp_path / name).write_bytes(gzip.compress(content, mtime=1))
    checksums = {name: md5(content) for name, content in unpacked.items()}
    publish("FASHION_MNIST", idx_files(), package_folder=tmp_path, unpacked_md5=checksums)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(b"altered"))
    assert load("fashion-mnist").test.targets.tolist() == LABELS[20:].tolist()
    downloaded = [path.name for path in download.FASHION_MNIST.folder.iterdir()]
    assert downloaded == ["t10k-labels-idx1-ubyte.gz"]


@pytest.mark.parametrize("reason", ["its checksum is wrong", "HTTP 404", "ConnectionError"])
def test_a_failed_download_keeps_nothing_and_says_how_to_get_the_files(publish, site, reason):
    closed = {"url": f"http://127.0.0.1:{free_port()}/"} if reason == "ConnectionError" else {}
    publish("FASHION_MNIST", idx_files(), **closed)
    served = site.folder / "train-images-idx3-ubyte.gz"
    served.write_bytes(served.read_bytes()[:-1])
    if reason == "HTTP 404":
        served.unlink()
    with pytest.raises(TrialyardError, match=reason) as error:
        load("fashion-mnist")
    folder = download.FASHION_MNIST.folder
    assert "apt-get install dataset-fashion-mnist" in str(error.value)
    assert str(folder) in str(error.value)
    assert not list(folder.iterdir())

    for name, content in idx_files().items():  # as the message says
        (folder / name).write_bytes(content)
    assert len(load("fashion-mnist").test) == 10


def test_cifar_10(publish):
    pixels = np.random.RandomState(0).randint(0, 256, (6, 4, 3072), np.uint8)
    names = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
    files = {name: {"data": pixels[i], "labels": [i] * 4} for i, name in enumerate(names)}
    files["batches.meta"] = {"label_names": list("abcdefghij")}
    members = {f"cifar-10-batches-py/{k}": pickle.dumps(v, 2) for k, v in reversed(files.items())}
    members["cifar-10-batches-py/readme.html"] = b"<html>"
    publish("CIFAR_10", {"cifar-10-python.tar.gz": tar_of(members)})
    data = load("CIFAR10")
    assert (data.shape, data.classes[1]) == ((3, 32, 32), "b")
    assert (data.validation.targets.tolist(), data.test.targets.tolist()) == ([4, 4], [5] * 4)
    assert data.test.inputs[0, 1, 0].tolist() == pixels[5, 0, 1024:1056].tolist()  # green, row 0


@pytest.mark.parametrize("resident_bytes", [data_cache.RESIDENT_BYTES, 0])
def test_flowers_102_trains_on_its_largest_split(publish, monkeypatch, resident_bytes):
    monkeypatch.setattr(data_cache, "RESIDENT_BYTES", resident_bytes)

    def jpeg(number):
        image = Image.new("RGB", (50 + number, 40), (30 * number, 0, 0))
        return written(lambda file: image.save(file, "JPEG"))

    def mat(**rows):
        return written(lambda file: scipy.io.savemat(file, rows))

    files = {
        "102flowers.tgz": tar_of({f"jpg/image_{n:05d}.jpg": jpeg(n) for n in range(1, 7)}),
        "imagelabels.mat": mat(labels=np.uint8([1, 102, 3, 4, 5, 6])),
        "setid.mat": mat(trnid=np.uint16([1]), valid=np.uint16([3, 4]), tstid=np.uint16([2, 5, 6])),
    }
    publish("FLOWERS_102", files)
    data = load("flowers-102")
    assert (data.shape, data.outputs, len(data.validation), len(data.test)) == (
        (3, 224, 224),
        102,
        2,
        1,
    )
    inputs, targets = data.train.tensors()
    assert targets.tolist() == [101, 4, 5]
    assert (inputs[:, 0].mean((1, 2)) * 255).tolist() == pytest.approx([60, 150, 180], abs=2)
