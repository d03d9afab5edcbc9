"""Writes a folder in IJB's layout, and scores it by the protocol, apart from the product."""

import numpy as np
from PIL import Image
from scipy.ndimage import map_coordinates
from sklearn.preprocessing import normalize

POINTS = np.array(
    [
        (38.2946, 51.6963),
        (73.5318, 51.5014),
        (56.0252, 71.7366),
        (41.5493, 92.3655),
        (70.7299, 92.2041),
    ]
)
FILES = ("name_5pts_score", "face_tid_mid", "template_pair_label")


def write_ijb(folder, people=12, faces=150):
    """Turned, scaled and partly cut-off patterns, in templates with stills and videos."""
    draw = np.random.default_rng(0)
    (folder / "loose_crop").mkdir(parents=True)
    (folder / "meta").mkdir()
    looks, tables = draw.integers(170, size=(people, 4, 4, 3)), ([], [], [])
    numbers = draw.choice(100_000, 3 * people, replace=False)
    for face, template in enumerate(draw.permutation(np.arange(faces) % len(numbers))):
        size, angle, scale = (
            draw.integers(40, 70, 2),
            draw.uniform(-0.5, 0.5),
            draw.uniform(0.4, 0.6),
        )
        turn = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        landmarks = (POINTS - 56) @ turn + size / 2 + draw.normal(size=(5, 2))
        pixels = looks[template % people] + draw.integers(86, size=(4, 4, 3))
        image = Image.fromarray(np.uint8(pixels * draw.uniform(0.6, 1))).resize(tuple(size))
        image.save(folder / "loose_crop" / (name := f"{face + 1}.jpg"))
        tables[0].append([name, *landmarks.ravel().round(3), round(draw.uniform(0.05, 1), 3)])
        tables[1].append([name, numbers[template], 7 * draw.integers(3)])
    for first, second in draw.permutation(np.transpose(np.triu_indices(len(numbers), 1))):
        tables[2].append([numbers[first], numbers[second], int((first - second) % people == 0)])
    for name, rows in zip(FILES, tables, strict=True):
        lines = (" ".join(map(str, row)) + "\n" for row in rows)
        (folder / f"meta/ijbc_{name}.txt").write_text("".join(lines))
    return folder


def _table(folder, name):
    return np.loadtxt(folder / f"meta/ijbc_{name}.txt", str)


def crops(folder):
    """By Umeyama's solution, as (faces, 112, 112, 3)."""
    aligned = []
    for name, *numbers in _table(folder, FILES[0]):
        landmarks = np.array(numbers[:10], float).reshape(5, 2)
        source, target = landmarks - landmarks.mean(0), POINTS - POINTS.mean(0)
        u, singular, vt = np.linalg.svd(target.T @ source)
        matrix = u @ vt * singular.sum() / np.square(source).sum()
        grid = np.stack(np.meshgrid(range(112), range(112)), axis=-1)
        x, y = ((grid - POINTS.mean(0)) @ np.linalg.inv(matrix).T + landmarks.mean(0)).T
        planes = np.array(Image.open(folder / "loose_crop" / name), float).transpose(2, 0, 1)
        warped = [map_coordinates(p, [y.T, x.T], order=1, mode="grid-constant") for p in planes]
        aligned.append(np.stack(warped, axis=-1).round().astype(np.uint8))
    return np.stack(aligned)


def template_cosines(folder, embeddings):
    """Each listed pair's cosine, and whether it is genuine."""
    embeddings = embeddings * _table(folder, FILES[0])[:, -1:].astype(float)
    _, templates, media = _table(folder, FILES[1]).T
    pooled = {}
    for template in set(templates):
        own = templates == template
        means = [embeddings[own & (media == medium)].mean(axis=0) for medium in set(media[own])]
        pooled[template] = normalize([np.sum(means, axis=0)])[0]
    pairs = _table(folder, FILES[2])
    return np.array([pooled[a] @ pooled[b] for a, b, _ in pairs]), pairs[:, 2] == "1"
