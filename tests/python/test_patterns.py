import struct
import zlib

import numpy as np
import pytest

import patterns
from servers import ROOT


def shades_of(file):
    data = file.read_bytes()
    width, height = struct.unpack(">II", data[16:24])
    rows = zlib.decompressobj().decompress(data[data.index(b"IDAT") + 4 :])
    return np.frombuffer(rows, np.uint8).reshape(height, 1 + width)[:, 1:].astype(int)


@pytest.mark.parametrize("name", patterns.patterns())
def test_the_picture_in_the_docs_is_what_the_server_computes(client, name):
    drawn = patterns.picture(patterns.weights(client, name))
    published = shades_of(ROOT / f"docs/patterns/{name}.png")
    assert np.array_equal(drawn == 0, published == 0)
    assert abs(drawn - published).max() <= 1
    assert f"(patterns/{name}.png)" in (ROOT / "docs/operators.md").read_text()
