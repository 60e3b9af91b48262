"""The NEXTPICK_* settings. Nothing outside `app` reads them."""

import os
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict
from redis import ConnectionPool, RedisError
from sqlalchemy import URL, exc, make_url

from domain.validation import get_error_message


class SettingsError(Exception):
    """A NEXTPICK_* setting is invalid."""


def _validate_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]*", key := key.strip()):
        raise ValueError("a key may contain only printable ASCII, without spaces")
    return key


def _require_escaped(*parts: str | None) -> None:
    """Reject an @ in the URL `parts`: part of the password would be logged as the host."""
    if any("@" in (part or "") for part in parts):
        raise ValueError("in a password, write @ as %40, / as %2F, ? as %3F and # as %23")


def _validate_aws_variables() -> None:
    """Reject the AWS_* values on which obstore would panic, with the value in its message."""
    url_pattern = r"https?://([a-zA-Z0-9_.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?(/[a-zA-Z0-9_./-]*)?"
    for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        match = re.fullmatch(url_pattern, os.environ.get(name, "https://unset"))
        if not match or int(match[2] or 0) >= 2**16:
            raise ValueError(f"{name} must be unset, or like https://HOST:PORT")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "REGION", "DEFAULT_REGION"):
        if not re.fullmatch(r"[!-~]+", os.environ.get(f"AWS_{name}", "unset")):
            raise ValueError(f"AWS_{name} must be unset, or printable ASCII without spaces")
    if ("AWS_ACCESS_KEY_ID" in os.environ) != ("AWS_SECRET_ACCESS_KEY" in os.environ):
        raise ValueError("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither")


def _expand_user(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise SettingsError(f"cannot find the home directory that {path} refers to") from None


def _validate_directory(path: str | Path) -> Path:
    """Return `path`, expanded. It need not exist, but neither it nor a parent may be a file."""
    directory = _expand_user(path)
    for ancestor in (directory, *directory.parents):
        with suppress(PermissionError):  # a command that needs the directory reports it
            if ancestor.exists() and not ancestor.is_dir():
                raise ValueError(f"{ancestor} is not a directory")
    return directory


_Key = Annotated[str, AfterValidator(_validate_key), Field(repr=False)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="NEXTPICK_", env_ignore_empty=True, protected_namespaces=()
    )

    home: Path = Path(".nextpick")
    database_url: str = Field("", repr=False)
    redis_url: str = Field("", repr=False)
    model_store: str = ""
    device: str = "auto"
    ray_address: str = ""
    cache_seconds: int = Field(300, ge=0, le=10**8)
    admin_key: _Key = ""
    api_key: _Key = ""
    old_admin_key: _Key = ""
    old_api_key: _Key = ""
    retrain_seconds: int = Field(6 * 3600, ge=0, le=10**9)
    retention_days: int = Field(0, ge=0, le=100_000)
    shown_days: int = Field(7, ge=0, le=100_000)
    shown_megabytes: int = Field(1024, ge=1, le=10**9)
    keep_versions: int = Field(5, ge=1)
    max_waiting: int = Field(2000, ge=1)
    access_log: bool = False

    @property
    def database(self) -> str:
        """The database URL: `database_url`, or a SQLite file in `home`."""
        default = URL.create("sqlite", database=str(self.home.absolute() / "nextpick.db"))
        return self.database_url or default.render_as_string()

    @property
    def models(self) -> Path | str:
        """The model store's root: an S3 URL or a directory."""
        if "://" in self.model_store:
            return self.model_store
        return _expand_user(self.model_store) if self.model_store else self.home / "models"

    @field_validator("home")
    @classmethod
    def _validate_home(cls, home: Path) -> Path:
        return _validate_directory(home)

    @field_validator("database_url")
    @classmethod
    def _validate_database_url(cls, url: str) -> str:
        try:
            parsed = make_url(url or "postgresql://")
        except exc.ArgumentError, ValueError:
            parsed = URL.create("unreadable")
        is_file = parsed.drivername == "sqlite" and parsed.database not in (None, "", ":memory:")
        if not is_file and parsed.get_backend_name() not in ("postgresql", "postgres"):
            raise ValueError("expected postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE")
        if not is_file:
            _require_escaped(parsed.host, parsed.database)
        return url

    @field_validator("redis_url")
    @classmethod
    def _validate_redis_url(cls, url: str) -> str:
        try:
            ConnectionPool.from_url(url or "redis://").make_connection()  # does not connect
        except ValueError, TypeError, RedisError:  # its own message could quote the password
            raise ValueError(
                "expected redis://HOST:PORT/NUMBER, with options valid for its scheme"
            ) from None
        if not url.startswith("unix:"):
            _require_escaped(*urlsplit(url)[2:])
        return url

    @field_validator("model_store")
    @classmethod
    def _validate_model_store(cls, store: str) -> str:
        if "://" not in store:
            if store:
                _validate_directory(store)
            return store
        if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]*(/(?!\.+(/|$))[\w.=-]+)*/?", store):
            raise ValueError("expected the path of a directory, or s3://BUCKET/PREFIX")
        if not find_spec("obstore"):
            raise ValueError("S3 needs an extra: in the checkout, run `pip install '.[s3]'`")
        _validate_aws_variables()
        return store.rstrip("/")

    @field_validator("device")
    @classmethod
    def _validate_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", device := device.lower()):
            raise ValueError("expected auto, cpu, cuda or cuda:N")
        return device


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        first_error = error.errors()[0]
        variable = f"NEXTPICK_{str(first_error['loc'][0]).upper()}"
        raise SettingsError(f"{variable}: {get_error_message(first_error)}") from None
