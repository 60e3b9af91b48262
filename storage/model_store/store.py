"""The model store: immutable directories of arrays and JSON. Loading one executes no code."""

import errno
import hashlib
import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from storage.errors import MissingModelError, ModelStoreDownError, StorageError, UnusableModelError
from storage.model_store import MANIFEST
from storage.model_store.local import LocalBackend

FORMAT = 1


class ModelArtifact(NamedTuple):
    manifest: Mapping[str, Any]
    item_ids: list[str]
    arrays: Mapping[str, NDArray[Any]]


class _Backend(Protocol):
    """Stores named directories of files."""

    def check_writable(self) -> None: ...
    def open_for_writing(self, name: str) -> AbstractContextManager[Path]: ...
    def open_for_reading(self, name: str) -> AbstractContextManager[Path]: ...
    def copy_directory(self, name: str, destination: Path) -> None: ...
    def list_names(self) -> list[str]: ...
    def delete_directory(self, name: str) -> None: ...
    def renew_lease(self, name: str) -> None: ...
    def get_lease_time(self, name: str) -> float: ...


class ModelStore:
    def __init__(self, root: Path | str) -> None:
        """`root` is a directory or an s3:// URL."""
        self.root = root
        self._backend = _create_backend(root)

    def check_writable(self) -> None:
        """Create the store and test a write, so that a run fails before it trains."""
        self._backend.check_writable()

    def save_artifact(self, name: str, artifact: ModelArtifact) -> None:
        """Write `artifact` to the directory `name`, atomically and durably."""
        with self._backend.open_for_writing(name) as path:
            for array_name, array in artifact.arrays.items():
                _write_array(path / f"{array_name}.npy", array)
            (path / "items.json").write_text(json.dumps(artifact.item_ids))
            checksums = {file.name: _compute_checksum(file) for file in sorted(path.iterdir())}
            manifest = {"format": FORMAT, **artifact.manifest, "checksums": checksums}
            manifest["seal"] = _compute_seal(json.loads(json.dumps(manifest)))
            (path / MANIFEST).write_text(json.dumps(manifest, indent=2))

    def copy_artifact(self, destination: ModelStore, name: str) -> None:
        with destination._backend.open_for_writing(name) as path:
            self._backend.copy_directory(name, path)

    def list_names(self) -> list[str]:
        """Return every directory's name. An unfinished one's ends with its intended name."""
        return self._backend.list_names()

    def delete_artifact(self, name: str) -> None:
        """Delete the directory `name` if it exists. Raise ModelStoreDownError on failure."""
        try:
            self._backend.delete_directory(name)
        except OSError as error:
            raise ModelStoreDownError(f"cannot delete {self.root}/{name}: {error}") from error

    def renew_lease(self, name: str) -> None:
        self._backend.renew_lease(name)

    def get_lease_time(self, name: str) -> float:
        """Return the Unix time of the directory's last write or renewal, or 0 if it is absent."""
        return self._backend.get_lease_time(name)

    def load_artifact(self, name: str) -> ModelArtifact:
        """Verify and load `name`. Arrays are mapped copy-on-write, so workers share memory."""
        model = f"the model in {self.root}/{name}"
        try:
            with self._backend.open_for_reading(name) as path:
                manifest = json.loads((path / MANIFEST).read_bytes())
                if manifest["format"] > FORMAT:
                    raise UnusableModelError(f"{model} needs a newer Nextpick: upgrade it")
                return _load_verified_artifact(path, manifest)
        except (OSError, ValueError, KeyError, TypeError) as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise StorageError(
                    f"there is no disk space to copy {model}: check TMPDIR"
                ) from error
            if isinstance(error, FileNotFoundError) and str(error.filename).endswith(MANIFEST):
                raise MissingModelError(
                    f"{model} is missing (it has no {MANIFEST}): give all processes of one "
                    "database the same NEXTPICK_MODEL_STORE, or train again"
                ) from error
            raise UnusableModelError(
                f"{model} is damaged or missing ({error}): activate another version, or train again"
            ) from error


def _create_backend(root: Path | str) -> _Backend:
    if isinstance(root, Path):
        return LocalBackend(root)
    from storage.model_store.s3 import S3Backend

    return S3Backend(root)


def _write_array(file: Path, array: NDArray[Any]) -> None:
    """Hide the file descriptor from NumPy, whose own write errors do not identify a full disk."""
    with file.open("wb") as stream:
        np.save(
            SimpleNamespace(write=stream.write), np.ascontiguousarray(array), allow_pickle=False
        )


def _load_verified_artifact(path: Path, manifest: dict[str, Any]) -> ModelArtifact:
    if manifest.pop("seal") != _compute_seal(manifest):
        raise ValueError(f"{MANIFEST} has changed since it was written")
    for file, checksum in manifest["checksums"].items():
        if _compute_checksum(path / file) != checksum:
            raise ValueError(f"{file} has changed since it was written")
    arrays = {
        file.removesuffix(".npy"): np.asarray(np.load(path / file, mmap_mode="c"))
        for file in manifest["checksums"]
        if file.endswith(".npy")
    }
    return ModelArtifact(manifest, json.loads((path / "items.json").read_bytes()), arrays)


def _compute_seal(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _compute_checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
