"""What a launch needs for the tests of `remote_dir`. tests/command.py calls `prepare`."""

import os
import time

import fsspec
from fsspec.implementations.local import LocalFileSystem


class Guarded(LocalFileSystem):
    """This machine's files at guarded://USER:PASSWORD@host/PATH. Its error quotes the password."""

    def __init__(self, password=None):
        if not password.endswith("-pass"):
            raise PermissionError(f"Login refused for {password}")
        super().__init__()

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": fsspec.utils.infer_storage_options(url)["password"]}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).rpartition("@host")[2])


def prepare():
    fsspec.register_implementation("guarded", Guarded)
    if "UPLOAD_SECONDS" in os.environ:
        from launcher.runs.remote_copy import RunUploader

        upload, seconds = RunUploader._send_checkpoint, float(os.environ["UPLOAD_SECONDS"])
        RunUploader._send_checkpoint = lambda *x: time.sleep(seconds) or upload(*x)
    if "OUTAGE_SECONDS" in os.environ:
        from launcher.execution import mirror

        mirror._OUTAGE_SECONDS = float(os.environ["OUTAGE_SECONDS"])
