"""Opens a verification set, in whichever format it is."""

from trainers.data.splits import existing
from trainers.domains.images.decode import Preprocessing
from trainers.domains.recognition.bin_file import read_bin
from trainers.domains.recognition.pairs import Pairs
from trainers.errors import InputError


def read_target(path: str, images: str | None, preprocessing: Preprocessing) -> Pairs:
    file = existing("eval.targets", path)
    try:
        if path.lower().endswith(".bin"):
            return read_bin(file, preprocessing)
        # These load pyarrow, which most runs don't need.
        from trainers.domains.recognition.ijb import read_ijb
        from trainers.domains.recognition.pairs_file import read_pairs

        if file.is_dir():
            return read_ijb(file, preprocessing)
        return read_pairs(file, existing("eval.images", images or "."), preprocessing)
    except OSError as error:
        raise InputError(f"eval.targets: can't read {error.filename}: {error.strerror}.") from error
