"""Image lists with landmarks or boxes, against scikit-image and against crops made beforehand."""

import numpy as np
import pytest
from PIL import Image
from skimage.transform import SimilarityTransform, warp

from tests.domains.images.formats import open_data
from trainers.errors import DamagedSample, InputError
from trainers.seeds import derive

TEMPLATE = np.array(
    [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ]
)
POINTS = "x1,y1,x2,y2,x3,y3,x4,y4,x5,y5"


def aligned(pixels, landmarks, side=112):
    transform = SimilarityTransform.from_estimate(landmarks, TEMPLATE * side / 112)
    return warp(
        pixels, transform.inverse, output_shape=(side, side), preserve_range=True, clip=False
    )


def write_faces(folder, count=4):
    """Write photos, and return each one's name, label, pixels and landmarks."""
    draw, faces = np.random.default_rng(0), []
    for number in range(count):
        pixels = draw.integers(256, size=(60, 50, 3), dtype=np.uint8)
        pose = SimilarityTransform(scale=draw.uniform(0.3, 0.5), rotation=draw.uniform(-0.5, 0.5))
        landmarks = (pose(TEMPLATE - 56) + 25 + draw.normal(size=(5, 2))).round(2)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        faces.append((f"{number}.png", f"p{number // 4}-{count // 8 or number}", pixels, landmarks))
    return faces


def write_list(path, faces, header=f"path,label,{POINTS}"):
    rows = [",".join([name, label, *map(str, points.ravel())]) for name, label, _, points in faces]
    path.write_text("\n".join([header, *rows]))
    return path


def pixels_of(data):
    return data.read_images(np.arange(len(data))).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("side", [112, 160])
def test_crops_equal_those_of_scikit_images_similarity_transform(tmp_path, side):
    faces = write_faces(tmp_path)
    file = write_list(tmp_path / "list.csv", faces)
    found = pixels_of(open_data("image_list", file, image_size=side, channels=3).train)
    expected = [aligned(pixels, landmarks, side) for *_, pixels, landmarks in faces]
    assert np.abs(found - np.array(expected)).max() < 0.51


@pytest.mark.parametrize(
    "text",
    [
        "path,label,left,top,right,bottom\n0.png,a,5,7,25,37\n1.png,b,-3,0,20,30",
        "\ufeffXMin;YMin;XMax;YMax;Label;Path\r\n5,2;7;25;37;a;0.png\r\n\r\n0;0;20;30;b;1.png\r\n",
        "path label x y w h split\n0.png a 5 7 20 30 train\n"
        "2.png a 1 1 9 9 val\n1.png b 0 0 20 30 train",
        '{"path":"0.png","label":"a","x1":5,"y1":7,"x2":25,"y2":37}\n'
        '{"path":"1.png","label":"b","x1":0,"y1":0,"x2":20,"y2":30.0}',
    ],
)
def test_a_box_is_cut_out(tmp_path, text):
    first, second, *_ = (pixels for *_, pixels, _ in write_faces(tmp_path))
    (tmp_path / "list.txt").write_text(text)
    data = open_data("image_list", tmp_path / "list.txt", image_size=[30, 20], channels=3).train
    assert np.array_equal(pixels_of(data), [first[7:37, 5:25], second[:30, :20]])
    assert np.array_equal(data.read_batch(np.arange(2), derive(np.arange(2)))[1], [0, 1])


def test_moved_landmarks_are_other_data_and_two_faces_in_a_photo_are_no_overlap(tmp_path):
    faces = write_faces(tmp_path)
    moved = [(name, label, pixels, points + 3) for name, label, pixels, points in faces]
    files = write_list(tmp_path / "a.csv", faces), write_list(tmp_path / "b.csv", moved)
    data = open_data("image_list", files[0], val_path=files[1])
    assert data.train.fingerprint() != data.val.fingerprint()
    data.check_unseen()
    with pytest.raises(InputError, match="overlaps"):
        open_data("image_list", files[0], val_path=files[0]).check_unseen()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label,nose_x,nose_y,eye_x,eye_y\n0.png,a,1,2,3,4", "nose_x may belong"),
        ("path,label,face_x,face_y,face_w,face_h\n0.png,a,1,2,3,4", "face_x may belong"),
        ("path,label,left,top,right,botom\n0.png,a,1,2,3,4", "left may belong"),
        ("path,label,x,y,w\n0.png,a,1,2,3", "x may belong"),
        ('path,label,bbox\n0.png,a,"[1,2,3,4]"', "bbox may belong"),
        ("0.png 0 1 2 3 4 5 6 7 8 9 10", "line 1: 11 numbers follow the path"),
        ("path,label,x,y,w,h\n0.png,a,1,2,9,9\n1.png,b,1,,9,9", "line 3: expected a number"),
        (f"path,label,x1,y1,x2,y2,{POINTS}\n0.png,a{',9,30' * 7}", "two columns are called x1"),
        ("path,label,x,y,w,h\n0.png,a,1,2,9,nan", "line 2: a coordinate is not finite"),
        ("path,label,x1,y1,x2,y2\n0.png,a,0.1,0.1,0.9,0.9", "line 2: the box is empty"),
        (f"path,label,{POINTS}\n0.png,a{',0.5' * 10}", "line 2: the landmarks are nearly one"),
        ("path,label,x,y,w,h\n0.png,a,1,2,9,9\n1.png,b,90,2,9,9", r"line 3: .* box lies outside"),
    ],
)
def test_coordinates_that_cannot_be_used_are_refused(tmp_path, text, message):
    write_faces(tmp_path)
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises((InputError, DamagedSample), match=message):
        pixels_of(open_data("image_list", tmp_path / "list.csv").train)


def test_other_numbers_in_a_list_are_left_alone(tmp_path):
    write_faces(tmp_path)
    rows = "path,label,width,height,age,sex,score\n0.png,a,1,2,3,4,5\n1.png,b,1,2,3,4,5"
    (tmp_path / "list.csv").write_text(rows)
    assert open_data("image_list", tmp_path / "list.csv").train.aligned_by is None
