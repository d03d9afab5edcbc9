import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.domains.images.formats import (
    MAGIC,
    claiming_size,
    flat,
    insightface,
    noise,
    open_data,
    shades,
    write_idx,
    write_rec,
)
from trainers.domains.images import recordio
from trainers.domains.images.recordio import RecordFile
from trainers.errors import DamagedSample, InputError

LABELS = [0] * 5 + [1] * 4 + [2] + [3] * 5
IMAGES = [flat(shade) for shade in range(len(LABELS))]
RECORDS = insightface(LABELS, IMAGES)
LAYOUTS = {
    "insightface": RECORDS,
    "record 0 first": [RECORDS[-1], *RECORDS[:-1]],
    "no identities": [*RECORDS[:15], (0, [16, 16], b"")],
    "vector labels": insightface([[label, 1] for label in LABELS], IMAGES),
    "im2rec": [(7 * key % 15, label, image) for key, label, image in RECORDS[:15]],
}
reusing_the_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def train(path, **settings):
    return open_data("recordio", path, **settings).train


@pytest.fixture
def headers_read(monkeypatch):
    offsets, heads = [], RecordFile.heads
    monkeypatch.setattr(RecordFile, "heads", lambda f, o: offsets.extend(o) or heads(f, o))
    return offsets


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(tmp_path, monkeypatch, layout, indexed):
    monkeypatch.setattr(recordio, "BATCH", 4)
    monkeypatch.setattr(recordio, "_SMALL_RECORD", 50)  # which the images are not
    write_rec(tmp_path, LAYOUTS[layout])
    if not indexed:
        (tmp_path / "train.idx").unlink()
    data = train(tmp_path if indexed else tmp_path / "train.rec")
    assert (data.labels.tolist(), data.class_names) == (LABELS, None)
    assert shades(data) == list(range(15))
    assert data.keys.tolist() == [key for key, _, image in LAYOUTS[layout] if image]


@settings(reusing_the_folder, max_examples=30)
@given(
    st.lists(st.lists(st.just(MAGIC) | st.binary(min_size=1, max_size=5), min_size=1), min_size=2)
)
def test_records_in_several_parts_are_joined(tmp_path, pieces):
    images = [b"".join(each) for each in pieces]
    write_rec(tmp_path, [(key, key, image) for key, image in enumerate(images)])
    for _ in ("with the index", "without"):
        data = train(tmp_path)
        assert [data.encoded(index) for index in range(len(data))] == images
        (tmp_path / "train.idx").unlink(missing_ok=True)


def test_identity_records_spare_most_headers(tmp_path, headers_read):
    labels = [7] * 40 + [3] * 60
    write_rec(tmp_path, insightface(labels, [b"never decoded"] * 100))
    data = train(tmp_path)
    assert [int(data.class_names[label]) for label in data.labels] == labels
    assert len(headers_read) == 2 * 2 + 3


def test_ranges_that_float32_has_rounded_still_give_every_label(
    tmp_path, monkeypatch, headers_read
):
    """Glint360K's keys pass 2²⁴. Here they are rounded to multiples of 4, as above 2²⁵."""
    labels = np.arange(9).repeat([30, 1, 2, 27, 25, 3, 41, 22, 30]).tolist()
    records = insightface(labels, [b"x"] * len(labels))
    for _, span, _ in records[len(labels) :]:
        span[:] = [max(1, 4 * round(key / 4)) for key in span]
    write_rec(tmp_path, records)
    keys = np.float32([2**24 - 1, 2**24 + 1, 2**25 + 2])
    assert recordio._rounding(keys).tolist() == [0, 1, 2]
    monkeypatch.setattr(recordio, "_rounding", lambda keys: np.full(np.shape(keys), 2))
    assert train(tmp_path).labels.tolist() == labels
    assert len(headers_read) < len(labels) / 2


def test_a_label_that_contradicts_its_identity_is_not_trained_on(tmp_path):
    write_rec(tmp_path, [(key, 3 if key == 3 else label, image) for key, label, image in RECORDS])
    with pytest.raises(DamagedSample, match=r"key 3: .*its label is 3, and its identity's is 0"):
        train(tmp_path)[2]


@pytest.mark.parametrize("label", [0.5, -1, 2**24 + 2, float("nan"), [1.5, 1]])
def test_a_label_that_is_no_class_is_refused(tmp_path, label):
    write_rec(tmp_path, [(4, 0, b"x"), (9, label, b"x")])
    with pytest.raises(InputError, match=r"train\.rec, key 9: the label is .* 0 to 16777216"):
        train(tmp_path, max_damaged=1)


def test_a_stated_class_count_is_checked(tmp_path):
    write_rec(tmp_path, RECORDS)
    with pytest.raises(InputError, match=r"key 11: the label 3 is outside 0 to 2.*num_classes=3"):
        train(tmp_path, num_classes=3)
    with pytest.raises(InputError, match=r"num_classes=5, but .* has 4 classes"):
        train(tmp_path, num_classes=5)
    (tmp_path / "property").write_bytes(b"\xef\xbb\xbf2, 112, 112\r\n15\r\n")
    with pytest.raises(InputError, match=r"key 10: the label 2 is outside 0 to 1.*property"):
        train(tmp_path)
    assert train(tmp_path, num_classes=4).num_classes == 4
    (tmp_path / "property").write_text("faces")
    with pytest.raises(InputError, match="property: expected 'classes,height,width'"):
        train(tmp_path)


def test_each_split_finds_its_file(tmp_path):
    with pytest.raises(InputError, match=r"has no \.rec file"):
        train(tmp_path)
    write_rec(tmp_path, [(0, 9, flat(90))], "val")
    write_rec(tmp_path, RECORDS, "faces")
    with pytest.raises(InputError, match=r"has faces\.rec, val\.rec"):
        train(tmp_path)
    val = open_data("recordio", tmp_path / "gone", val_path=tmp_path, num_classes=4).val
    assert (shades(val), val.labels.tolist(), val.class_names) == ([90], [0], ["9"])


def cut(folder, offsets):
    (folder / "train.rec").write_bytes((folder / "train.rec").read_bytes()[: offsets[15] + 40])


def overwrite(folder, offsets):
    with (folder / "train.rec").open("r+b") as file:
        file.seek(offsets[8])
        file.write(b"junk")


@pytest.mark.parametrize(
    ("harm", "indexed", "lost", "message"),
    [
        (cut, True, 15, "key 15: .*truncated"),
        (cut, False, 15, "key 15: .*truncated"),
        (overwrite, True, 8, "key 8: .*no record starts at offset"),
        (overwrite, False, 8, r"the record at byte \d+: .*no record starts"),
        (lambda f, o: write_idx(f, o | {8: o[8] + 4}), True, 8, "key 8: .*no record starts"),
        (lambda f, o: write_idx(f, o | {8: 10**12}), True, 8, "key 8: .*but the file ends at"),
    ],
)
def test_a_damaged_record_is_named_or_skipped(tmp_path, harm, indexed, lost, message):
    harm(tmp_path, write_rec(tmp_path, RECORDS[:15]))
    if not indexed:
        (tmp_path / "train.idx").unlink()
    with pytest.raises(InputError, match=rf"train\.rec, {message}.*dataset\.max_damaged"):
        train(tmp_path)
    dataset = open_data("recordio", tmp_path, max_damaged=1)
    assert shades(dataset.train) == [shade for shade in range(15) if shade != lost - 1]
    assert len(dataset.damage.skipped) == 1


def test_a_download_that_broke_off_is_refused_without_a_scan(tmp_path, headers_read):
    cut(tmp_path, write_rec(tmp_path, RECORDS))
    with pytest.raises(InputError, match=r"key 15: .*truncated"):
        train(tmp_path)
    assert len(headers_read) == 1 + 5


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (noise(0)[:-100], "truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n", "not an image"),
        (claiming_size(13_000, 13_000), "limit of 150,000,000 pixels"),
        (claiming_size(10**6, 10**6), "limit of 150,000,000 pixels"),
        (b"", "it is empty"),
    ],
    ids=["cut JPEG", "PostScript", "large", "vast", "empty"],
)
def test_a_damaged_image_is_named_by_its_key(tmp_path, image, cause):
    write_rec(tmp_path, insightface(LABELS, [*IMAGES[:2], image, *IMAGES[3:]]))
    data = train(tmp_path)
    assert len(data.fingerprint()) == 64
    with pytest.raises(DamagedSample, match=rf"train\.rec, key 3: .*{cause}"):
        shades(data)


def test_an_untidy_index_is_read_and_a_wrong_one_explained(tmp_path, caplog):
    offsets, idx = write_rec(tmp_path, RECORDS), tmp_path / "train.idx"
    lines = [f"{key} {offset}" for key, offset in sorted(offsets.items(), reverse=True)]
    idx.write_text("\ufeffkey\toffset\r\n" + "\r\n\r\n".join(lines))
    assert shades(train(tmp_path)) == list(range(15))
    assert not caplog.text
    write_idx(tmp_path, dict(list(offsets.items())[:7]))
    with pytest.raises(InputError, match=r"train\.idx is truncated"):
        train(tmp_path)
    write_idx(tmp_path, offsets | {9: offsets[4]})
    with pytest.raises(InputError, match=r"train\.idx: key 4 and key 9 have the same offset"):
        train(tmp_path)
    for text, line in (("1\t0\n\n2\t-4\n", 3), ("n/a\t0\n2\t4\n", 1)):
        idx.write_text(text)
        with pytest.raises(
            InputError, match=rf"train\.idx, line {line}: expected a whole.*Restore"
        ):
            train(tmp_path)


WORDS = st.sampled_from(
    [MAGIC, b"\xff" * 4, bytes(4), b"\0\0\0\x20", b"\0\0\x80\x7f", b"\0\0\0\x5e"]
)


@pytest.mark.filterwarnings("error")
@settings(reusing_the_folder, max_examples=80)
@given(
    edits=st.lists(st.tuples(st.integers(0, 190), WORDS | st.binary(max_size=4)), max_size=4),
    end=st.none() | st.integers(0, 760),
    idx=st.sampled_from(["keep", "remove"]) | st.text("0189 \t\n-x", max_size=30),
    allowed=st.sampled_from([0, 99]),
)
def test_any_bytes_give_records_or_our_own_error(tmp_path, edits, end, idx, allowed):
    write_rec(tmp_path, insightface(LABELS, [b"x", MAGIC * 2, *[b"abcd"] * 13]))
    content = bytearray((tmp_path / "train.rec").read_bytes())
    for word, new in edits:
        content[4 * word : 4 * word + len(new)] = new
    (tmp_path / "train.rec").write_bytes(content[:end])
    if idx == "remove":
        (tmp_path / "train.idx").unlink()
    elif idx != "keep":
        (tmp_path / "train.idx").write_text(idx)
    try:
        data = train(tmp_path, max_damaged=allowed)
        outcome = data.fingerprint() and set(data.labels) == set(range(data.num_classes))
    except InputError as error:
        outcome = str(tmp_path / "train.") in str(error)
    assert outcome
