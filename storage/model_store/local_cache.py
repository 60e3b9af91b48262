"""The serving workers' local copies of models. Overwriting a mapped file would crash them."""

from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from cachetools import LRUCache
from filelock import FileLock

from storage.errors import ModelStoreDownError, UnusableModelError
from storage.model_store.store import ModelArtifact, ModelStore

_FETCH_TIMEOUT_SECONDS = 1.0
_MAX_PENDING_FETCHES = 4

type _Artifacts = dict[str, ModelArtifact]


class LocalModelCache:
    """Copies models on a background thread, so that requests do not wait for a slow bucket."""

    def __init__(self, store: ModelStore, root: Path) -> None:
        self._store = store
        self._local_store = ModelStore(root)
        self._lock = FileLock(f"{root}.lock")
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model-cache")
        self._futures: LRUCache[str, Future[_Artifacts]] = LRUCache(_MAX_PENDING_FETCHES)
        self._is_slow = False

    def load_artifacts(
        self, version: str, directory_names: set[str], *, blocking: bool
    ) -> _Artifacts | None:
        """Return the artifacts of `version` by directory name, or None while they are downloading.

        Unless `blocking`, the wait for a bucket is bounded. After a timeout or an outage, calls do
        not wait at all until a download has finished.
        """
        if version not in self._futures:
            self._futures[version] = self._executor.submit(self._fetch_artifacts, directory_names)
        future = self._futures[version]
        if isinstance(self._store.root, Path):
            wait([future])
        elif not self._is_slow:
            wait([future], None if blocking else _FETCH_TIMEOUT_SECONDS)
        if not future.done():
            self._is_slow = True
            return None
        del self._futures[version]
        self._is_slow = isinstance(future.exception(), ModelStoreDownError)
        return future.result()

    def delete_copies(self, keep: Container[str]) -> None:
        """Delete the copies not named in `keep`. A memory-mapped model remains usable."""
        for name in self._local_store.list_names():
            if name not in keep and not name.startswith("."):
                self._local_store.delete_artifact(name)

    def _fetch_artifacts(self, names: set[str]) -> _Artifacts:
        artifacts = {name: self._fetch_artifact(name) for name in names}
        self.delete_copies(keep=names)
        return artifacts

    def _fetch_artifact(self, name: str) -> ModelArtifact:
        with suppress(OSError), self._lock:  # the disk may be full
            self._local_store.check_writable()
            if name not in self._local_store.list_names():  # another worker may have copied it
                self._store.copy_artifact(self._local_store, name)
        try:
            return self._local_store.load_artifact(name)
        except UnusableModelError:
            self._local_store.delete_artifact(name)
            return self._store.load_artifact(name)
