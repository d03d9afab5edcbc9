"""Opens any path that a user gives as images."""

from pathlib import Path

from trainers.data.damage import Damage
from trainers.domains.images.decode import Preprocessing, is_image_name
from trainers.domains.images.files import EncodedImages
from trainers.domains.images.folder import ImageFolder, find_images, is_unread_photo
from trainers.domains.images.image_list import ImageList
from trainers.domains.images.recordio import Records, find_rec
from trainers.errors import InputError


def open_images(
    path: Path, preprocessing: Preprocessing, damage: Damage, like: object = None
) -> EncodedImages:
    """One image, a folder, a list or a `.rec`, whose images each have a `name` and a `label`.

    Args:
        path: The file or folder.
        preprocessing: How an image becomes the model's input.
        damage: Counts the records that are left out.
        like: The run's data set. A folder shares its extensions. A list may share its folder of
            images, and its packing.
    """
    try:
        if path.suffix in (".rec", ".idx") or (path.is_dir() and any(path.glob("[!.]*.rec"))):
            return Records(find_rec("dataset.val_path", path), damage, preprocessing)
        if path.is_dir() or is_image_name(path.name) or is_unread_photo(path):
            extensions = like.extensions if isinstance(like, ImageFolder) else ()
            return find_images(path, preprocessing, extensions)
        if not isinstance(like, ImageList):
            like = ImageList(path=str(path))
            like.preprocessing, like.damage = preprocessing, damage
        return like.open("dataset.val_path", path, "predict")
    except OSError as error:
        raise InputError(f"Can't read {error.filename or path}: {error.strerror}.") from error
