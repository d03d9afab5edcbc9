"""Keeps the copy of a run or a sweep in `remote_dir`, and fetches it back.

The copy has the folder's own layout, and can be resumed whenever its writer is killed:

- A checkpoint is whole once its manifest is there. That is written last, and deleted first.
- What a checkpoint relies on, such as the metrics and the best checkpoint, is there before it.
- A record says that the run has ended only once all of its files are there.
- A checkpoint is deleted only once a newer one is whole.

`writer.json` names the one launch that may write there. A later launch of the same run takes over.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.runs.differences import settings_hash
from launcher.runs.folder import RunFolder
from launcher.runs.lock import TRANSFER_LOCK, may_be_locked
from launcher.runs.remote import RemoteError, RemoteFile, RemoteFolder
from trainers.system.atomic_write import partial_path

if TYPE_CHECKING:
    from filelock import BaseFileLock

RUN, SWEEP, MANIFEST = "run.json", "sweep.json", "manifest.json"
_WRITER = "writer.json"
#: In a local folder whose fetch has not ended.
_FETCHING = ".fetching"
_IN_CHECKPOINT = re.compile(r"checkpoints/step-(\d+)/[^/]+")
_PARALLEL_FILES = 4
_OTHER_PLACE = "Choose another remote_dir"

Files = Mapping[str, RemoteFile]
#: A local file's size and time, or None if it is gone.
Stamp = tuple[int, int] | None


def default_folder(remote: RemoteFolder) -> Path:
    """Return the local folder of a job without `output_dir`. Each launch finds the same one."""
    return Path.cwd() / "outputs" / remote.local_name


def transfer_lock(folder: Path) -> "BaseFileLock":
    """Return the lock by which a job's nodes take turns to copy their shared folder."""
    from filelock import FileLock  # slow to import

    return FileLock(folder / TRANSFER_LOCK, thread_local=False, preserve_lock_file=True)


def is_copied(name: str) -> bool:
    """Return whether a file, other than a record or a checkpoint's, belongs to the copy."""
    first, _, _ = name.partition("/")
    is_hidden = os.path.basename(name).startswith(".")
    return not is_hidden and first not in ("checkpoints", "slurm", RUN, SWEEP, _WRITER)


def whole_checkpoints(names: Iterable[str]) -> dict[int, list[str]]:
    """Return the files of each checkpoint that has a manifest, by step. The manifest comes last."""
    by_step: dict[int, list[str]] = {}
    for name in sorted(names, key=lambda name: name.endswith(f"/{MANIFEST}")):
        if (match := _IN_CHECKPOINT.fullmatch(name)) and "/." not in name:
            by_step.setdefault(int(match[1]), []).append(name)
    return {step: files for step, files in by_step.items() if files[-1].endswith(f"/{MANIFEST}")}


def in_parallel(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        list(threads.map(transfer, names))


def parse_record(remote: RemoteFolder, name: str, content: bytes) -> dict[str, Any]:
    """Return the content of a remote record, or refuse a file that is none."""
    with suppress(ValueError):
        if isinstance(record := json.loads(content), dict):
            return record
    raise ConfigError(f"{remote / name} is damaged. Restore it, or delete that folder.")


def prepare_run(remote: RemoteFolder, folder: Path, config: Tree) -> None:
    """Fetch the run that a job continues, or check that a new run can be copied."""
    with _unless_unreachable(goes_on=RunFolder(folder).holds_run):
        fetch_run(remote, folder, config)
        if not RunFolder(folder).holds_run:
            remote.check_writable()


def prepare_sweep(remote: RemoteFolder, folder: Path) -> None:
    """Fetch the sweep that a command continues, or check that a new sweep can be copied."""
    with _unless_unreachable(goes_on=(folder / SWEEP).exists()):
        fetch_sweep(remote, folder)
        if not (folder / SWEEP).exists():
            remote.check_writable()


@contextmanager
def _unless_unreachable(goes_on: bool) -> Iterator[None]:
    """Let a launch go on in an outage if its folder is here. Otherwise it might start over."""
    try:
        yield
    except RemoteError as error:
        if not goes_on:
            raise ConfigError(
                f"remote_dir: {error} Check the URL and your credentials, or try again later."
            ) from error
        print(f"warning: remote_dir: {error} Going on from the local folder.", file=sys.stderr)


def fetch_any(remote: RemoteFolder, folder: Path) -> None:
    """Fetch the run or the sweep that the remote folder must hold."""
    if remote.read(RUN) is not None:
        fetch_run(remote, folder)
    elif remote.read(SWEEP) is not None:
        fetch_sweep(remote, folder)
    else:
        raise ConfigError(f"{remote} holds no run and no sweep. Give the URL that was remote_dir.")


def fetch_run(remote: RemoteFolder, folder: Path, config: Tree | None = None) -> None:
    """Fetch the run if it is only in the remote folder, or if it has got further there.

    Args:
        remote: Where the copy is, or is going to be.
        folder: The run's local folder, which need not exist.
        config: That of the job that will run there. It must fit the run before any is fetched.

    Raises:
        ConfigError: If the remote folder holds something else.
    """
    _check_apart(remote, folder)
    content = remote.read(RUN)
    if content is None:
        _check_is_free(remote, settings_hash(config) if config else None)
        return
    record, files = parse_record(remote, RUN, content), remote.files()
    if RunFolder(folder).holds_run:
        _check_is_same_run(remote, record, folder)
        if not _is_ahead(record, files, folder) or may_be_locked(folder):
            return
    elif not (folder / _FETCHING).exists():
        RunFolder(folder).admit({})  # which refuses a folder with other files
    if config:
        _check_fits(remote, config)
    with transfer_lock(folder):
        if RunFolder(folder).holds_run and not _is_ahead(record, files, folder):
            return  # another node has fetched it
        (folder / _FETCHING).touch()
        in_parallel(lambda x: remote.download(x, folder / x), filter(is_copied, files))
        for step, names in sorted(whole_checkpoints(files).items()):
            _fetch_checkpoint(remote, names, folder / "checkpoints" / f"step-{step}")
        RunFolder(folder).write_record(record)
        (folder / _FETCHING).unlink()


def fetch_sweep(remote: RemoteFolder, folder: Path) -> None:
    """Fetch all that the remote folder has of a sweep beyond the local one."""
    _check_apart(remote, folder)
    content = remote.read(SWEEP)
    if content is None:
        _check_is_free(remote, SWEEP)
    if may_be_locked(folder) or RunFolder(folder).holds_run:  # the sweep will refuse the folder
        return
    files = remote.files()
    runs = [os.path.dirname(name) for name in files if name.endswith(f"/{RUN}")]
    if content and (not (folder / SWEEP).exists() or _has_more_jobs(remote, content, folder)):
        jobs = parse_record(remote, SWEEP, content).get("jobs", ())
        in_jobs = tuple(f"{name}/" for name in (*jobs, *runs))
        own = [name for name in files if is_copied(name) and not name.startswith(in_jobs)]
        _fetch_sweeps_files(remote, own, folder)
    for name in runs:
        fetch_run(remote / name, folder / name)


def _fetch_sweeps_files(remote: RemoteFolder, names: list[str], folder: Path) -> None:
    if not (folder / SWEEP).exists() and not (folder / _FETCHING).exists():
        for name in (name for name in names if (folder / name).exists()):
            raise ConfigError(
                f"output_dir: {folder} has no {SWEEP}, but a {name} that the sweep in {remote} "
                "would overwrite. Choose another folder."
            )
    with transfer_lock(folder):
        (folder / _FETCHING).touch()
        in_parallel(lambda name: remote.download(name, folder / name), names)
        remote.download(SWEEP, folder / SWEEP)
        (folder / _FETCHING).unlink()


def _fetch_checkpoint(remote: RemoteFolder, names: list[str], target: Path) -> None:
    if _content(target / MANIFEST) == remote.read(names[-1]):
        return
    partial = partial_path(target)
    shutil.rmtree(partial, ignore_errors=True)
    in_parallel(lambda name: remote.download(name, partial / os.path.basename(name)), names)
    shutil.rmtree(target, ignore_errors=True)
    partial.rename(target)


class Uploader(ABC):
    """Brings a folder's remote copy up to date, again and again, while a launch writes to it."""

    def __init__(self, folder: Path, remote: RemoteFolder) -> None:
        self.folder, self.remote = folder, remote
        self._writer: bytes | None = None  # the content of writer.json, once it is ours
        #: The files there. Those that are known to be up to date have their local stamps.
        self._there: dict[str, object] = {}

    @abstractmethod
    def has_begun(self) -> bool:
        """Return whether the launch has begun to write the folder."""

    @abstractmethod
    def news(self) -> object:
        """Return a value that changes when there is something that should be sent at once."""

    @abstractmethod
    def upload(self) -> None:
        """Send all that has changed.

        Raises:
            ConfigError: If the remote folder can't be written, or is not this launch's to write.
            OSError: If a local file can't be read, as when it has just been pruned.
        """

    def _become_writer(self, settings: str) -> None:
        writer = json.dumps({"settings": settings, "launch": uuid.uuid4().hex}).encode()
        if self.remote.read(_WRITER) is None:
            self.remote.create(_WRITER, writer)  # of two launches that try at once, one wins
        else:
            self.remote.write(_WRITER, writer)
        self._writer = writer

    def _check_is_writer(self) -> None:
        writer = self.remote.read(_WRITER)
        if writer is None:  # the copy was deleted, so the next attempt makes it anew
            self._writer, self._there = None, {}
            raise RemoteError(f"{self.remote / _WRITER} is gone.")
        if writer != self._writer:
            raise ConfigError(f"Another launch has begun to write to {self.remote}.")

    def _local_files(self, left_out: Collection[str]) -> dict[str, Stamp]:
        """Return the stamp of each file that `is_copied`, outside the folders with these names."""
        stamps = {}
        for parent, folders, files in os.walk(self.folder):
            prefix = Path(parent).relative_to(self.folder)
            folders[:] = [name for name in folders if str(prefix / name) not in left_out]
            for name in (str(prefix / file) for file in files):
                path = self.folder / name
                if is_copied(name) and path.is_file() and not path.is_symlink():
                    stamps[name] = _stamp(path)
        return stamps

    def _send_files(self, stamps: Mapping[str, Stamp]) -> None:
        def send(name: str) -> None:
            with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
                self.remote.upload(_lasting_path(file), name)
                self._there[name] = stamps[name]

        self._check_is_writer()
        in_parallel(send, [name for name in stamps if self._there.get(name) != stamps[name]])

    def _send_record(self, name: str, content: bytes) -> None:
        if self._there.get(name) != content:
            self._check_is_writer()
            self.remote.write(name, content)
            self._there[name] = content


class RunUploader(Uploader):
    """Sends a run. `launch` is the id of the job that will write it, if that is yet to start."""

    def __init__(self, folder: Path, remote: RemoteFolder, launch: str | None = None) -> None:
        super().__init__(folder, remote)
        self._launch = launch
        self._run: object = None
        self._lock: BaseFileLock | None = None

    def has_begun(self) -> bool:
        return _local_record(self.folder).get("launch") == self._launch

    def news(self) -> object:
        return _local_steps(self.folder)

    def upload(self) -> None:
        # In this order, so that each is no newer than the files that it relies on.
        content = (self.folder / RUN).read_bytes()
        steps = _local_steps(self.folder)
        record = json.loads(content)
        if self._writer is None:
            self._hold_lock()
            if record["status"] != "running" and self.remote.read(RUN) == content:
                return
            self._take_over(record)
        if _identity(record) != self._run:
            raise ConfigError(f"{self.folder} holds another run now.")
        best = self._best_step(steps)
        with ExitStack() as opened:
            # The best comes first, since the newest relies on it.
            unsent = [step for step in sorted(steps, key=lambda x: x != best) if self._lacks(step)]
            checkpoints = {step: self._open_checkpoint(step, opened) for step in unsent}
            files = self._local_files(left_out=["checkpoints"])
            self._send_files(files)
            if record["status"] == "running":
                self._send_record(RUN, content)
            for step, paths in checkpoints.items():
                self._send_checkpoint(step, paths)
        self._send_record(RUN, content)
        self._prune({*steps, best}, max(steps, default=0), files)

    def close(self) -> None:
        """Let another process copy the run."""
        if self._lock:
            self._lock.release()

    def _hold_lock(self) -> None:
        """Keep the other nodes from taking over, until `close` or the end of this process."""
        self._lock = self._lock or transfer_lock(self.folder)
        if not self._lock.is_locked:
            self._lock.acquire()

    def _take_over(self, record: Tree) -> None:
        """Become the one writer of the remote folder, and learn what it holds."""
        settings = settings_hash(RunFolder(self.folder).recorded_config())
        content, files = self.remote.read(RUN), {}
        if content is None:
            _check_is_free(self.remote, settings)
        else:
            there, files = parse_record(self.remote, RUN, content), self.remote.files()
            _check_is_same_run(self.remote, there, self.folder)
            if _is_ahead(there, files, self.folder):
                raise ConfigError(f"The run has got further in {self.remote} than here.")
        self._there = dict.fromkeys(files)
        for names in _usable_checkpoints(files, self.folder).values():
            manifest = self.folder / names[-1]
            if _content(manifest) == self.remote.read(names[-1]):
                self._there[names[-1]] = _stamp(manifest)
        # A frozen file is large, and is named by its checksum.
        for name in (name for name in files if _is_frozen(name) and (self.folder / name).exists()):
            self._there[name] = _stamp(self.folder / name)
        self._become_writer(settings)
        self._run = _identity(record)

    def _best_step(self, steps: list[int]) -> int | None:
        with suppress(ValueError, LookupError):  # there is none, or a resume will set it aside
            state = self.folder / f"checkpoints/step-{steps[0]}/state.json"
            return json.loads(state.read_bytes())["progress"]["best_step"]
        return None

    def _lacks(self, step: int) -> bool:
        manifest = _manifest_of(step)
        return self._there.get(manifest) != _stamp(self.folder / manifest)

    def _open_checkpoint(self, step: int, opened: ExitStack) -> dict[str, str]:
        """Return a path for each of a checkpoint's files that stays valid if the job prunes it.

        Otherwise, over a slow link, no checkpoint might ever arrive.
        """
        manifest = _manifest_of(step)
        listed = json.loads((self.folder / manifest).read_bytes())["crc32"]
        names = [manifest, *(f"{os.path.dirname(manifest)}/{file}" for file in listed)]
        return {x: _lasting_path(opened.enter_context((self.folder / x).open("rb"))) for x in names}

    def _send_checkpoint(self, step: int, paths: Mapping[str, str]) -> None:
        def send(name: str) -> None:
            stamp = _stamp(Path(paths[name]))
            if self._there.get(name) != stamp:  # or else it has arrived before an outage
                self._there[name] = None
                self.remote.upload(paths[name], name)
                self._there[name] = stamp

        manifest = _manifest_of(step)
        self._check_is_writer()
        if manifest in self._there:  # another launch has saved the same step, with other bits
            self._remove([manifest])
        in_parallel(send, paths.keys() - {manifest})
        self._check_is_writer()
        send(manifest)

    def _prune(self, kept: Collection[int | None], newest: int, files: Collection[str]) -> None:
        """Delete what the job has replaced. What is merely missing here may be all that is left."""
        replaced = []
        for name in self._there:
            match = _IN_CHECKPOINT.fullmatch(name)
            if match and int(match[1]) < newest and int(match[1]) not in kept:
                replaced.append(name)
            # A finished run has a note in place of the frozen weights that are in its result.
            successors = (f"{name.removesuffix('.safetensors')}.json", "model.safetensors")
            if _is_frozen(name) and name not in files and all(x in files for x in successors):
                replaced.append(name)
        if replaced:
            self._check_is_writer()
            self._remove(sorted(replaced, key=lambda name: not name.endswith(f"/{MANIFEST}")))

    def _remove(self, names: list[str]) -> None:
        self.remote.remove(names)
        for name in names:
            del self._there[name]


class SweepUploader(Uploader):
    """Sends a sweep's own files, and its runs. On a cluster, a running job sends its run itself."""

    def __init__(self, folder: Path, remote: RemoteFolder, on_cluster: bool) -> None:
        super().__init__(folder, remote)
        self._on_cluster = on_cluster
        self._jobs: set[str] = set()
        self._running: dict[str, RunUploader] = {}
        self._sent: dict[str, Stamp] = {}  # the stamp of each ended run's record

    def has_begun(self) -> bool:
        return (self.folder / SWEEP).is_file()

    def news(self) -> object:
        runs = [
            (
                name,
                _local_record(self.folder / name).get("status"),
                _local_steps(self.folder / name),
            )
            for name in self._unsent_runs()
        ]
        return _stamp(self.folder / SWEEP), runs

    def upload(self) -> None:
        content = (self.folder / SWEEP).read_bytes()
        self._jobs = set(json.loads(content)["jobs"])
        if self._writer is None:
            self._take_over()
        self._send_files(self._local_files(left_out=self._jobs))
        self._send_record(SWEEP, content)
        errors = []
        for name in self._unsent_runs():
            try:
                self._send_run(name)
            except RemoteError:
                raise
            except (ConfigError, OSError) as error:  # one run must not hold up the others
                errors.append(error)
        if errors:
            raise errors[0]

    def _take_over(self) -> None:
        content = self.remote.read(SWEEP)
        if content is None:
            _check_is_unclaimed(self.remote, SWEEP)  # its jobs' files may be there already
        elif _has_more_jobs(self.remote, content, self.folder):
            raise ConfigError(f"The sweep has more jobs in {self.remote} than here.")
        self._become_writer(SWEEP)
        self._sent.clear()

    def _unsent_runs(self) -> list[str]:
        stamps = {name: _stamp(self.folder / name / RUN) for name in sorted(self._jobs)}
        return [name for name, stamp in stamps.items() if stamp != self._sent.get(name)]

    def _send_run(self, name: str) -> None:
        folder = self.folder / name
        stamp = _stamp(folder / RUN)
        has_ended = _local_record(folder).get("status") != "running"
        if name not in self._running:
            if (self._on_cluster and not has_ended) or _is_being_copied(folder):
                return
            self._running[name] = RunUploader(folder, self.remote / name)
        self._running[name].upload()
        if has_ended and not may_be_locked(folder):  # or else its logs may still grow
            self._running.pop(name).close()
            self._sent[name] = stamp


def _check_apart(remote: RemoteFolder, folder: Path) -> None:
    if path := remote.local_path:
        there, here = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
        if there.is_relative_to(here) or here.is_relative_to(there):
            raise ConfigError(f"remote_dir: {remote} overlaps with {folder}. {_OTHER_PLACE}.")


def _check_is_free(remote: RemoteFolder, settings: str | None) -> None:
    """Refuse a remote folder without a record, unless it is empty or was begun for this job."""
    _check_is_unclaimed(remote, settings)
    if remote.read(_WRITER) is None and (file := remote.any_file()):
        raise ConfigError(
            f"remote_dir: {remote} holds other files, such as {file}. Choose a new folder for "
            f"each run or sweep, as in remote_dir={remote}/NAME."
        )


def _check_is_unclaimed(remote: RemoteFolder, settings: str | None) -> None:
    """Refuse a remote folder that a launch with other settings has begun to write to.

    One with the same settings may have been killed within its first upload.
    """
    writer = remote.read(_WRITER)
    if writer is not None and parse_record(remote, _WRITER, writer).get("settings") == settings:
        return
    if remote.read(RUN) is not None:
        raise ConfigError(f"remote_dir: {remote} holds a single run. {_OTHER_PLACE}.")
    if remote.read(SWEEP) is not None:
        raise ConfigError(f"remote_dir: {remote} holds a sweep. Add -m, or choose another.")
    if writer is not None:
        raise ConfigError(f"remote_dir: {remote} is taken by another run. {_OTHER_PLACE}.")


def _check_is_same_run(remote: RemoteFolder, record: Tree, folder: Path) -> None:
    own = RunFolder(folder).read_record()
    if _identity(own) != _identity(record):
        raise ConfigError(
            f"remote_dir: {remote} holds another run than {folder} does. {_OTHER_PLACE}. "
            "To continue the run that is there, choose a new output_dir."
        )


def _check_fits(remote: RemoteFolder, config: Tree) -> None:
    """Refuse a job that couldn't continue the remote run, before much of it is fetched."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in (RUN, "config.yaml"):
            remote.download(name, Path(scratch, name))
        try:
            RunFolder(Path(scratch)).admit(config)
        except ConfigError as error:
            message = str(error).replace(scratch, str(remote))
            raise ConfigError(message.replace("output_dir", "remote_dir")) from error


def _is_ahead(record: Tree, files: Files, folder: Path) -> bool:
    """Return whether the remote run with this record and these files is further than the local."""
    if RunFolder(folder).read_record()["status"] == "finished":
        return False
    newest = max(_usable_checkpoints(files, folder), default=-1)
    return record.get("status") == "finished" or newest > max(_local_steps(folder), default=-1)


def _usable_checkpoints(files: Files, folder: Path) -> dict[int, list[str]]:
    """Return the whole remote checkpoints, without those that a job here has found damaged."""
    return {
        step: names
        for step, names in whole_checkpoints(files).items()
        if not (folder / "checkpoints" / f"damaged-step-{step}").exists()
    }


def _has_more_jobs(remote: RemoteFolder, content: bytes, folder: Path) -> bool:
    """Return whether the remote sweep has jobs beyond the local one's. Refuse another sweep."""
    there, here = set(parse_record(remote, SWEEP, content).get("jobs", ())), _local_jobs(folder)
    if there - here and here - there:
        raise ConfigError(
            f"remote_dir: {remote} holds another sweep than {folder} does. {_OTHER_PLACE}. "
            "To continue the sweep that is there, choose a new output_dir."
        )
    return bool(there - here)


def _local_jobs(sweep: Path) -> set[str]:
    try:
        return set(json.loads((sweep / SWEEP).read_bytes())["jobs"])
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{sweep / SWEEP} is damaged. Choose another output_dir.") from error


def _local_steps(folder: Path) -> list[int]:
    """Return the steps of a run's checkpoints, newest first."""
    names = (x.relative_to(folder).as_posix() for x in folder.glob(f"checkpoints/*/{MANIFEST}"))
    return sorted(whole_checkpoints(names), reverse=True)


def _manifest_of(step: int) -> str:
    return f"checkpoints/step-{step}/{MANIFEST}"


def _identity(record: Tree) -> object:
    """Return what all launches of one run have in common, and no other run has."""
    return record.get("id"), record.get("started")


def _local_record(folder: Path) -> Tree:
    with suppress(OSError, ValueError):
        return json.loads((folder / RUN).read_bytes())
    return {}


def _is_being_copied(folder: Path) -> bool:
    with suppress(TimeoutError), transfer_lock(folder).acquire(blocking=False):
        return False
    return True


def _is_frozen(name: str) -> bool:
    return name.startswith("frozen/") and name.endswith(".safetensors")


def _lasting_path(file: IO[bytes]) -> str:
    """Return a path to an open file, which outlasts its being replaced or deleted."""
    return f"/dev/fd/{file.fileno()}"


def _stamp(path: Path) -> Stamp:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
