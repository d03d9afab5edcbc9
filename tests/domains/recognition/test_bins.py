import os
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher import compose
from launcher.errors import ConfigError
from tests.domains.images.formats import flat, shades
from trainers.domains.images.decode import Preprocessing
from trainers.domains.recognition.verification_sets import read_target
from trainers.errors import InputError

SHADES = [1, 2, 3, 1, 4, 5]
IMAGES, SAME = [flat(shade) for shade in SHADES], [True, False, True]
ARRAYS = [np.frombuffer(image, np.uint8).copy() for image in IMAGES]
CONTENTS = {
    "bytes": (IMAGES, SAME),
    "bytearrays": [list(map(bytearray, IMAGES)), [1, 0, 1]],
    "arrays": (ARRAYS, np.array(SAME)),
    "columns": ([array[:, None] for array in ARRAYS], list(np.array(SAME))),
    "integer flags": (tuple(IMAGES), np.array([1, 0, 1])),
}
PICKLES = {
    f"{name}, protocol {protocol}": pickle.dumps(content, protocol)
    for name, content in CONTENTS.items()
    for protocol in range(6)
}
PICKLES["NumPy 1"] = PICKLES["columns, protocol 3"].replace(b"numpy._core", b"numpy.core")
PICKLES["Python 2"] = b"\x80\x02](%be](\x88\x89\x88e\x86." % b"".join(
    b"U" + bytes([len(image)]) + image for image in IMAGES
)
PICKLES["Python 2, protocol 0"] = b"((%bl(I01\nI00\nI01\nlt." % b"".join(
    b"S'%b'\n" % b"".join(b"\\x%02x" % byte for byte in image) for image in IMAGES
)


def read(folder, content):
    (folder / "faces.BIN").write_bytes(content)
    return read_target(str(folder / "faces.BIN"), None, Preprocessing((1, 4, 4)))


@pytest.mark.parametrize("kind", PICKLES)
def test_every_kind_of_pickle_gives_the_same_pairs(tmp_path, kind):
    pairs = read(tmp_path, PICKLES[kind])
    assert np.array(shades(pairs.images))[pairs.members].ravel().tolist() == SHADES
    assert (pairs.name, pairs.same.tolist(), len(pairs.images)) == ("faces", SAME, 5)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_cannot_run_code(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"faces\.BIN: .*asks for 'posix\.mkdir'"):
        read(tmp_path, pickle.dumps(([MakesAFolder(), *IMAGES[1:]], SAME), protocol))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((IMAGES[:5], SAME), "5 images and 3 flags"),
        ((IMAGES[:2], SAME[:1]), "scoring needs two"),
        ((IMAGES, [1, 0, 2]), "neither true nor false"),
        (([np.zeros((4, 4, 3), np.uint8)] * 6, SAME), "nor a flat uint8 array"),
        ((np.array(IMAGES, object), SAME), "array of another type"),
        ({"images": IMAGES}, "has other things in it"),
        (IMAGES, "holds something else"),
        (([*IMAGES[:5], b"junk"], SAME), r"image 5 \(pair 2.*not an image"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"faces\.BIN.*{message}"):
        shades(read(tmp_path, pickle.dumps(content)).images)


GIB = (2**30).to_bytes(8, "little")


@pytest.mark.parametrize(
    "content",
    [
        b"\x8e" + GIB,
        b"\x96" + GIB,
        b"\x95" + GIB,
        b"Nr" + GIB[:4] + b".",
        b"cbuiltins\nbytearray\nJ" + GIB[:4] + b"\x85R.",
        b"cnumpy\nndarray\nJ" + GIB[:4] + b"\x85R.",
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nJ" + GIB[:4] + b"\x85C\x01b\x87R.",
        b"(c_codecs\nencode\nq\0X\0\0\1\0" + b"a" * 2**16 + b"\x85q\1" + b"h\0h\1R" * 999 + b"l.",
        b"})" + b"q\0h\0\x86" * 99 + b"Ns.",
    ],
    ids=["bytes", "bytearray", "frame", "memo", "call", "array", "shape", "repeats", "hash"],
)
def test_sizes_that_a_pickle_claims_cost_nothing(tmp_path, content):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"faces\.BIN"):
            read(tmp_path, content)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(list(PICKLES)),
    st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 3), st.binary(max_size=4)), max_size=3),
)
def test_any_bytes_give_pairs_or_our_own_error(tmp_path, kind, edits):
    content = bytearray(PICKLES[kind])
    for start, length, new in edits:
        start %= len(content)
        content[start : start + length] = new
    try:
        outcome = len(shades(read(tmp_path, content).images)) > 0
    except InputError as error:
        outcome = "faces.BIN" in str(error)
    assert outcome


def test_only_pairs_files_take_a_folder_of_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.bin", "pairs.txt"):
        (tmp_path / name).touch()
    assert compose("eval.targets=[a.bin]").eval.images is None
    with pytest.raises(ConfigError, match=r"eval\.images: give the folder .*pairs\.txt"):
        compose("eval.targets=[a.bin,pairs.txt]")
    with pytest.raises(ConfigError, match=r"eval\.images: \.bin files and IJB folders hold"):
        compose("eval.targets=[a.bin]", "eval.images=.")
    with pytest.raises(ConfigError, match=r"dataset\.path: with dataset\.label_file"):
        compose("dataset=image_list", "dataset.path=pairs.txt", "dataset.label_file=pairs.txt")
