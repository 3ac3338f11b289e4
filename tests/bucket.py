"""A stand-in for S3's client, whose objects are the files of one flat folder. It opens no connection."""

import io
import os
import secrets
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec

VARIABLE = "ROBUSTLR_TEST_BUCKET"


class Upload(io.BytesIO):
    """An object appears when it is closed."""

    def __init__(self, target):
        super().__init__()
        self.target = target

    def close(self):
        if not self.closed:
            (partial := self.target.with_name(f"#{secrets.token_hex(8)}")).write_bytes(self.getvalue())
            partial.replace(self.target)
        super().close()


class Bucket(fsspec.AbstractFileSystem):
    protocol = "s3"

    def stored(self, path):
        return Path(os.environ[VARIABLE], quote(self._strip_protocol(path), safe=""))

    def listing(self):
        return [unquote(name) for name in os.listdir(os.environ[VARIABLE]) if name[0] != "#"]

    def find(self, path, **_):
        path = self._strip_protocol(path)
        return sorted(key for key in self.listing() if key == path or key.startswith(f"{path}/"))

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        if (found := self.dircache.get(path)) is None:
            depth, prefix = (path.count("/") + 2, f"{path}/") if path else (1, "")
            names = {
                "/".join(key.split("/")[:depth]) for key in self.listing() if key.startswith(prefix) or key == path
            }
            if not names:
                raise FileNotFoundError(path)
            found = self.dircache[path] = [self.entry(name) for name in sorted(names)]
        return found if detail else [entry["name"] for entry in found]

    def entry(self, name):
        try:
            return {"name": name, "type": "file", "size": self.stored(name).stat().st_size}
        except FileNotFoundError:
            return {"name": name, "type": "directory", "size": 0}

    def _open(self, path, mode="rb", **_):
        return {"rb": lambda file: io.BytesIO(file.read_bytes()), "wb": Upload}[mode](self.stored(path))

    def _rm(self, path):
        self.stored(path).unlink(missing_ok=True)


fsspec.register_implementation("s3", Bucket, clobber=True)
