"""The model store's S3 backend. obstore reads the AWS_* variables itself."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path, PurePosixPath

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from storage.errors import ModelStoreDownError
from storage.model_store import MANIFEST
from storage.temporary_directories import create_temporary_directory

_TEMPORARY_PREFIX = "nextpick-s3-"
_LEASE_FILE = ".lease"
_MAX_STALLED_ATTEMPTS = 3  # consecutive attempts of one download that receive no byte
_CREDENTIALS_HINT = "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and their permissions"
_ENDPOINT_HINT = "check the server, NEXTPICK_MODEL_STORE, AWS_ENDPOINT_URL, AWS_REGION and the keys"


class S3Backend:
    """S3 cannot rename, so a directory exists only while its manifest does."""

    def __init__(self, url: str) -> None:
        self._url = url
        try:
            self._client = _create_client(url, idle_seconds=4, max_retries=2, retry_seconds=6)
            # A failed upload discards a training run, so uploads have longer timeouts.
            self._upload_client = _create_client(
                url, idle_seconds=60, max_retries=20, retry_seconds=120
            )
        except BaseError:  # obstore's message quotes the value, which may be a secret
            raise ModelStoreDownError(
                f"cannot open the model store {url}: an AWS_* variable has a value that is not "
                "valid, so check those besides the keys"
            ) from None

    def check_writable(self) -> None:
        with self._translate_errors():
            self._client.put(".writable", b"")
            self._client.delete(".writable")  # deleting old models needs this permission

    @contextmanager
    def open_for_writing(self, name: str) -> Iterator[Path]:
        with create_temporary_directory(_TEMPORARY_PREFIX) as path:
            yield path
            with self._translate_errors():
                for file in sorted(path.iterdir(), key=lambda file: file.name == MANIFEST):
                    self._upload_client.put(f"{name}/{file.name}", file, max_concurrency=4)

    @contextmanager
    def open_for_reading(self, name: str) -> Iterator[Path]:
        with create_temporary_directory(_TEMPORARY_PREFIX) as path:
            self.copy_directory(name, path)
            yield path  # memory maps stay valid after their files are deleted

    def copy_directory(self, name: str, destination: Path) -> None:
        if MANIFEST not in (files := self._list_files(name)):
            raise FileNotFoundError(errno.ENOENT, "No such object", MANIFEST)
        for file in files:
            with (destination / file).open("wb") as stream:
                stream.writelines(self._download_chunks(f"{name}/{file}"))

    def list_names(self) -> list[str]:
        with self._translate_errors():
            return list(self._client.list_with_delimiter()["common_prefixes"])

    def delete_directory(self, name: str) -> None:
        with self._translate_errors():
            for file in sorted(self._list_files(name), key=lambda file: file != MANIFEST):
                self._client.delete(f"{name}/{file}")

    def renew_lease(self, name: str) -> None:
        with self._translate_errors():
            self._client.put(f"{name}/{_LEASE_FILE}", b"")

    def get_lease_time(self, name: str) -> float:
        with self._translate_errors():
            objects = self._client.list_with_delimiter(name)["objects"]
        return max((each["last_modified"].timestamp() for each in objects), default=0)

    def _list_files(self, name: str) -> list[str]:
        with self._translate_errors():
            objects = self._client.list_with_delimiter(name)["objects"]
        # Consoles and copying tools mark a directory with an empty object that has its name.
        return [PurePosixPath(each["path"]).name for each in objects if each["path"] != name]

    def _download_chunks(self, key: str) -> Iterator[bytes]:
        """obstore resumes a broken download only within `retry_timeout` of its first request."""
        offset = 0
        stalled_attempt_count = 0
        with self._translate_errors():
            while True:
                response = self._client.get(
                    key, options={"range": {"offset": offset}} if offset else {}
                )
                size = response.meta["size"]
                try:
                    for chunk in response.stream(min_chunk_size=0):
                        offset += len(chunk)
                        stalled_attempt_count = 0
                        yield chunk
                    return
                except BaseError, OSError:
                    stalled_attempt_count += 1
                    if offset == size:
                        return
                    if stalled_attempt_count == _MAX_STALLED_ATTEMPTS:
                        raise

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise `ModelStoreDownError` with only the error code: the message can contain secrets."""
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            is_denied = isinstance(error, PermissionDeniedError | UnauthenticatedError)
            code = re.search(r"<Code>(\w+)</Code>", str(error))
            cause = f"answered {code[1]}" if code else "gave no usable answer"
            hint = _CREDENTIALS_HINT if is_denied else _ENDPOINT_HINT
            raise ModelStoreDownError(f"the model store {self._url} {cause}: {hint}") from None


def _create_client(url: str, *, idle_seconds: int, max_retries: int, retry_seconds: int) -> S3Store:
    """Return a client whose transfers time out only after `idle_seconds` without data."""
    return S3Store.from_url(
        url,
        disable_bulk_delete=True,  # some providers lack `POST ?delete`
        client_options={
            "allow_http": True,  # applies only to an http:// endpoint
            "connect_timeout": timedelta(seconds=idle_seconds),
            "read_timeout": timedelta(seconds=idle_seconds),
            "timeout": timedelta(days=1),
        },
        retry_config={
            "max_retries": max_retries,
            "retry_timeout": timedelta(seconds=retry_seconds),
        },
    )
