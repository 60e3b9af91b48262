"""The admin and API keys. During a rotation, each role's old key is also accepted."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hmac import compare_digest
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Literal, get_args

from app.errors import ConflictError
from app.settings import Settings, SettingsError

Role = Literal["admin", "api"]
ROLES: tuple[Role, ...] = get_args(Role)

DEMO_DIRECTORY = "demo"  # the demo's home, inside the configured one
_CACHE_SECONDS = 1.0


class Key:
    """The key of `role`: from its setting, or else from a file in the home directory."""

    def __init__(self, settings: Settings, role: Role) -> None:
        self.setting_name = f"NEXTPICK_{role.upper()}_KEY"
        self.configured_key: str = getattr(settings, f"{role}_key")
        self.path = settings.home / f"{role}.key"
        self._role = role
        self._configured_old_key: str = getattr(settings, f"old_{role}_key")
        self._file_keys: list[str] = []
        self._old_path = settings.home / f"old-{role}.key"

    def create_file(self) -> None:
        if self.configured_key:
            return
        if not self.path.exists():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            temporary_path = self._write_temporary_key()
            with suppress(FileExistsError):
                os.link(temporary_path, self.path)  # atomic: one concurrent process succeeds
            temporary_path.unlink()
        if not _read_key_file(self.path):
            raise SettingsError(f"{self.path} is empty: delete it, and a new key will be generated")

    def read_accepted_keys(self) -> list[str]:
        if not self.configured_key:
            with suppress(OSError):  # for example, when no file descriptor is available
                self._file_keys = [_read_key_file(self.path), _read_key_file(self._old_path)]
        keys = (self.configured_key, *self._file_keys, self._configured_old_key)
        return [key for key in keys if key]

    def rotate_key(self) -> None:
        self._require_file_key()
        if not self.path.exists():  # no service would accept a key created here
            raise ConflictError(
                f"there is no {self.path} to rotate: set NEXTPICK_HOME to the service's home"
            )
        if self._old_path.exists():
            raise ConflictError(
                f"an old key is still in use: first run `nextpick keys retire {self._role}`"
            )
        temporary_path = self._write_temporary_key()
        os.chown(
            temporary_path, self.path.stat().st_uid, -1
        )  # root may rotate for the service's user
        os.link(self.path, self._old_path)
        temporary_path.replace(self.path)

    def retire_old_key(self) -> None:
        self._require_file_key()
        try:
            self._old_path.unlink()
        except FileNotFoundError:  # in the wrong home, success would leave the old key working
            raise ConflictError(
                f"there is no {self._old_path} to retire: if you expected one, check NEXTPICK_HOME"
            ) from None

    def _require_file_key(self) -> None:
        if self.configured_key:
            old_setting_name = self.setting_name.replace("_", "_OLD_", 1)
            raise ConflictError(
                f"this key comes from {self.setting_name}: put the new key there, and keep the "
                f"old one in {old_setting_name} for as long as callers use it"
            )

    def _write_temporary_key(self) -> Path:
        with NamedTemporaryFile("w", dir=self.path.parent, delete=False) as file:  # mode 0600
            print(secrets.token_urlsafe(32), file=file, flush=True)
            os.fsync(file.fileno())
        return Path(file.name)


class Keyring:
    """Maps keys to roles. A new key is valid immediately; a retired one expires within a second."""

    def __init__(self, settings: Settings) -> None:
        self._keys = {role: Key(settings, role) for role in ROLES}
        self._reload_keys()

    def get_role(self, *credentials: bytes) -> Role | None:
        if not any(credentials):
            return None
        if time.monotonic() < self._cache_expires_at and (role := self._match_role(credentials)):
            return role
        self._reload_keys()
        return self._match_role(credentials)

    def read_admin_keys(self) -> list[str]:
        """Return the accepted admin keys, the current one first."""
        return self._keys["admin"].read_accepted_keys()

    def _match_role(self, credentials: tuple[bytes, ...]) -> Role | None:
        for role, key in self._accepted_keys:
            for credential in credentials:
                if compare_digest(credential, key):
                    return role
        return None

    def _reload_keys(self) -> None:
        self._accepted_keys = [
            (role, value.encode())
            for role, key in self._keys.items()
            for value in key.read_accepted_keys()
        ]
        self._cache_expires_at = time.monotonic() + _CACHE_SECONDS


@contextmanager
def serve_keys(settings: Settings) -> Iterator[None]:
    """Create the missing key files, and hold a shared lock that marks their home as served."""
    keys = [Key(settings, role) for role in ROLES]
    for key in keys:
        key.create_file()
    if all(key.configured_key for key in keys):  # the home need not exist
        yield
        return
    with _lock_directory(settings.home, fcntl.LOCK_SH):
        yield


def find_served_key(settings: Settings, role: Role) -> Key:
    """Return the demo's key if only the demo is being served, or if only it has a key file."""
    demo_home = settings.home / DEMO_DIRECTORY
    key = Key(settings, role)
    demo_key = Key(settings.model_copy(update={"home": demo_home}), role)
    if not demo_key.path.exists() or _is_served(settings.home):
        return key
    return demo_key if _is_served(demo_home) or not key.path.exists() else key


def _is_served(home: Path) -> bool:
    try:
        with _lock_directory(home, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


@contextmanager
def _lock_directory(directory: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def _read_key_file(path: Path) -> str:
    try:
        return path.read_text().strip()
    except FileNotFoundError:
        return ""
