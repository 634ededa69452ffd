"""Object stores: parsing their URIs, connecting through pyarrow, and lending credentials to workers.

pyarrow is imported only once a URI is used, so that a local config is read without it.
"""

import configparser
import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from orchestrator.errors import InputError, did_you_mean

OPTIONS = {"s3": ("endpoint_override", "scheme", "region"), "gs": ("endpoint_override", "scheme")}
"""The query options that each scheme's URIs may have, under pyarrow's names."""

_URI = re.compile(r"(?P<scheme>\w+)://(?P<bucket>[^/?]*)(?P<key>.*?)(?:\?(?P<query>\w+=.*))?", re.DOTALL)
# A secret key may have a slash in it, and no bucket has a colon.
_URI_WITH_CREDENTIALS = re.compile(
    r"(s3a?|gs|gcs)://([^/?]*:.*@|.*[?&][\w-]*(secret|token|key|signature|credential|password)[\w-]*=|.*\?.*@)",
    re.IGNORECASE | re.DOTALL,
)

# By itself, pyarrow waits over a minute and a half for a server that does not answer.
_ATTEMPTS, _CONNECT_SECONDS, _SILENT_SECONDS = 2, 3, 10
_DENIED = re.compile(r"ACCESS_DENIED|SIGNATURE_DOES_NOT|INVALID_ACCESS_KEY|ExpiredToken|PERMISSION_DENIED|UNAUTHENTIC")
_UNREACHABLE = re.compile(r"NETWORK_CONNECTION|UNAVAILABLE")
_CREDENTIAL_VARIABLES = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
}

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_OTHER_WAYS_IN = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_SETTINGS = (
    ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    ("AWS_REGION", "AWS_DEFAULT_REGION"),
    ("AWS_EC2_METADATA_DISABLED",),
)
"""Groups of variables to lend. A node that has set one of a group takes none of that group."""


@dataclass(frozen=True)
class Bucket:
    """A bucket, and how to connect to it."""

    scheme: str
    name: str
    query: str = ""
    is_data_source: bool = False
    """Data is read with pyarrow's own settings: any of its schemes and options, and retries that last minutes."""

    @property
    def options(self) -> dict[str, str]:
        return dict(parse_qsl(self.query))

    @property
    def query_suffix(self) -> str:
        return f"?{self.query}" if self.query else ""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}"


def is_uri(text: str) -> bool:
    return "://" in text


def check_no_credentials(text: str) -> None:
    """Refuse a URI that holds a secret. The message leaves the URI out, so that it can be logged."""
    if _URI_WITH_CREDENTIALS.match(text.strip()):
        raise InputError(
            "a URI must not hold credentials, since it is logged and stored. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or GOOGLE_APPLICATION_CREDENTIALS, instead."
        )


def parse_uri(text: str) -> tuple[Bucket, str]:
    """Split a URI into its bucket and its key, which is taken as written and has no slash at either end."""
    check_no_credentials(text)
    uri = _URI.fullmatch(text)
    if uri is None or uri["scheme"] not in OPTIONS:
        raise InputError(f"give a path, or a URI that starts with s3:// or gs://, not {text.partition('://')[0]}://.")
    bucket, parts = Bucket(uri["scheme"], uri["bucket"], uri["query"] or ""), [*filter(None, uri["key"].split("/"))]
    if not re.fullmatch(r"[\w.-]+", bucket.name):
        raise InputError(
            f"{text} must start with a bucket's name, as in s3://bucket/runs/first. "
            "A server of your own goes in AWS_ENDPOINT_URL."
        )
    if {".", ".."} & set(parts):
        raise InputError(f"{text} has . or .. in it, which mean nothing in a bucket. Spell it out.")
    known = OPTIONS[bucket.scheme]
    for name in bucket.options.keys() - known:
        raise InputError(f"{name} is not an option of a URI.{did_you_mean(name, known)} It takes {', '.join(known)}.")
    return bucket, "/".join(parts)


def parse_data_location(text: str) -> tuple[Bucket | None, str]:
    """Split a data source's location into its bucket, if it is in one, and its absolute path as pyarrow names it.

    Unlike an output's URI, it may hold % escapes and a glob.
    """
    from pyarrow import fs

    check_no_credentials(text)
    if (uri := _URI.fullmatch(text)) is None:
        return None, str(Path(text).absolute())
    bucket = Bucket(uri["scheme"], uri["bucket"], uri["query"] or "")
    if bucket.scheme == "s3" and bucket.options.keys() <= set(OPTIONS["s3"]):
        # A data source's client retries for minutes, which suits reading but not a mistyped endpoint.
        check_reachable(bucket, unquote(uri["key"]).strip("/"))
    # Unescaped, a glob's characters would be taken for the URI's own syntax.
    filesystem, path = fs.FileSystem.from_uri(f"{bucket}{quote(uri['key'], safe='/%')}{bucket.query_suffix}")
    return None if isinstance(filesystem, fs.LocalFileSystem) else replace(bucket, is_data_source=True), path


class BucketError(OSError):
    """A request failed, which says nothing about the file that it was for."""


class Denied(BucketError):
    """The server refused the credentials, so a retry would not help."""


def filesystem_of(bucket: Bucket) -> Any:
    """The bucket's client: one for each process and set of credentials, since connections do not survive a fork."""
    settings = [(name, value) for name, value in os.environ.items() if name.startswith(("AWS_", "GOOGLE_"))]
    return _connect(bucket, os.getpid(), frozenset(settings))


@functools.lru_cache(maxsize=16)
def _connect(bucket: Bucket, *_: object) -> Any:
    from pyarrow import fs

    if bucket.is_data_source:
        return fs.FileSystem.from_uri(f"{bucket}/{bucket.query_suffix}")[0]
    if bucket.scheme == "gs":
        return fs.GcsFileSystem(**bucket.options, retry_time_limit=timedelta(seconds=_SILENT_SECONDS))
    endpoint = endpoint_of(bucket)
    region = bucket.options.get("region") or (None if endpoint else fs.resolve_s3_region(bucket.name))
    return fs.S3FileSystem(
        **bucket.options | {"endpoint_override": endpoint, "region": region},
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_SILENT_SECONDS,
        retry_strategy=fs.AwsStandardS3RetryStrategy(_ATTEMPTS),
        allow_delayed_open=True,  # a small file takes one request, not three
    )


def endpoint_of(bucket: Bucket) -> str | None:
    """The server that the URI or the environment names. pyarrow reads the variables only in `from_uri`."""
    variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") if bucket.scheme == "s3" else ()
    return next(filter(None, (bucket.options.get("endpoint_override"), *map(os.environ.get, variables))), None)


@contextmanager
def connection(bucket: Bucket, is_writing: bool = False) -> Iterator[Any]:
    """Yield the bucket's file system, and turn its errors into `BucketError`s that name the cause."""
    from pyarrow import ArrowException

    try:
        yield filesystem_of(bucket)
    except (OSError, ArrowException) as error:  # for GCS, some answers of the server are no OSError
        # A write needs no file to be there. "Not found" means that the server has forgotten the upload.
        if isinstance(error, BucketError) or (isinstance(error, FileNotFoundError) and not is_writing):
            raise
        text, endpoint = " ".join(str(error).split()).rstrip("."), endpoint_of(bucket)
        where = f"{bucket} at {re.sub(r'[^/]*@', '', endpoint)}" if endpoint else bucket
        if _DENIED.search(text):
            hint = f"Check {_CREDENTIAL_VARIABLES[bucket.scheme]}, and what they may do there"
            raise Denied(f"{where} refused the credentials. {hint}") from None
        if _UNREACHABLE.search(text):
            raise BucketError(f"{where} cannot be reached ({text.rpartition('Details: ')[2]})") from None
        raise BucketError(f"{where} failed: {text}") from None


def check_reachable(bucket: Bucket, key: str) -> None:
    """Refuse a wrong endpoint, wrong credentials or a missing bucket, which would look like a missing file."""
    from pyarrow import fs

    try:
        with connection(bucket) as filesystem:
            if key and filesystem.get_file_info(f"{bucket.name}/{key}").type != fs.FileType.NotFound:
                return
        with suppress(Denied), connection(bucket) as filesystem:  # the credentials may be good for one prefix alone
            if filesystem.get_file_info(bucket.name).type == fs.FileType.NotFound:
                raise InputError(f"there is no bucket {bucket}. Create it, or check its name and the endpoint.")
    except OSError as error:
        raise InputError(f"{error}.") from None


def credentials_to_lend() -> dict[str, str]:
    """The driver's S3 endpoint and keys, as variables for workers whose nodes have none."""
    return _set_among(*(name for group in _SETTINGS for name in group)) | _own_keys()


def borrow_credentials(variables: Mapping[str, str]) -> None:
    """Set those of the driver's variables for which this node has nothing of its own."""
    lacking = [name for group in _SETTINGS if not _set_among(*group) for name in group]
    if not (_own_keys() or _set_among(*_OTHER_WAYS_IN)):
        lacking += _KEYS
    os.environ.update({name: variables[name] for name in lacking if name in variables})


def _own_keys() -> dict[str, str]:
    if os.environ.get(_KEYS[0]):
        return _set_among(*_KEYS)
    profiles = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeError):  # its message would quote the file
        profiles.read(os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or Path.home() / ".aws/credentials")
    profile = os.environ.get("AWS_PROFILE", "default")
    return {name: value for name in _KEYS if (value := profiles.get(profile, name, fallback=None))}


def _set_among(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}
