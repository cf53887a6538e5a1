"""What S3, GCS and Azure need beyond plain fsspec: their errors, and listings in one request."""

import contextlib
import io
import json
import threading
import time
import weakref
from collections.abc import Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any
from urllib.request import getproxies

from syncd.store.backends.protocol import DeniedError, Listed, RefusedError, UnsupportedError
from syncd.store.backends.remote import RemoteBackend
from syncd.store.limits import Limits

_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # how the names of S3 Express end
_GREATEST_SKEW = 15 * 60  # seconds, for a request that Azure takes
_UNUSABLE_KEY = frozenset(
    f"KMS.{cause}Exception" for cause in ("AccessDenied", "Disabled", "KMSInvalidState", "NotFound")
)
_KEY_REMEDY = "allow kms:GenerateDataKey and kms:Decrypt on the key"
_ENCRYPTION_REMEDY = (
    f"if the bucket demands SSE-KMS, {_KEY_REMEDY}, and set FSSPEC_S3="
    """'{"s3_additional_kwargs": {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "KEY_ARN"}}'"""
)


class _BucketBackend(RemoteBackend):
    creates_atomically = takes_a_loop = True

    clock_lead = 0.0
    """Seconds by which the server's clock was ahead of ours at the last listing."""

    def list(self, folder: str, after: str = "") -> list[Listed]:
        filesystem, root = self._connected()
        bucket, _, prefix = f"{root.rstrip('/')}/{folder}/".partition("/")
        found: list[Listed] = []
        token = None
        while True:
            try:
                page, token = self._page(filesystem, bucket, prefix, after, token)
            except FileNotFoundError as error:
                raise self._no_bucket() from error
            found += (item._replace(name=item.name.removeprefix(prefix)) for item in page)
            if not token:
                return [item for item in found if item.name > after and "/" not in item.name]

    def _page(
        self, filesystem: Any, bucket: str, prefix: str, after: str, token: str | None
    ) -> "_Page":
        raise NotImplementedError

    def _make_folder(self, name: str) -> None:
        """Buckets have no folders, and `makedirs` would create a mistyped bucket."""

    def _no_bucket(self) -> RefusedError:
        return RefusedError("the bucket does not exist", "create it, or correct the URL")

    def _skewed_clock(self) -> RefusedError:
        return RefusedError(
            "this machine's clock is too far from the store's",
            "set the clock, as with `timedatectl set-ntp true`; a container has its host's",
        )


_Page = tuple[list[Listed], str | None]


class S3Backend(_BucketBackend):
    credentials_remedy = (
        "check the AWS credentials (AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY) "
        "and that they allow listing, reading, writing and deleting there"
    )

    def __init__(self, url: str, options: Mapping[str, Any], limits: Limits) -> None:
        super().__init__(url, options, limits)
        self._heeds_conditions = self._rejects_conditions = False  # neither is known yet
        self._creating = threading.Lock()

    def create(self, name: str, data: bytes) -> bool:
        """Many servers speak S3, and some reject or ignore `If-None-Match`."""
        if self._heeds_conditions:
            return super().create(name, data)
        with self._creating:  # so that at least our own threads never overwrite each other
            if self.creates_atomically:
                with contextlib.suppress(UnsupportedError):
                    return self._create_and_test(name, data)
                self._rejects_conditions, self.creates_atomically = True, False
            with contextlib.suppress(FileNotFoundError):
                self.read(name)
                return False
            if not self._rejects_conditions:
                return super().create(name, data)
            self.write(name, data)
            return True

    def _create_and_test(self, name: str, data: bytes) -> bool:
        """The same bytes again do no harm, and show whether the server heeds the condition."""
        created = super().create(name, data)
        overwrites = created and super().create(name, data)
        self._heeds_conditions = self.creates_atomically = not overwrites
        return created

    def _open(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        filesystem, root = super()._open(options)
        filesystem.retries = 1
        filesystem.max_concurrency = 1  # or a whole read asks for the size first
        filesystem.read_timeout = 24 * 3600  # ours applies, which grows with the size
        filesystem.config_kwargs = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 2 * self._limits.concurrency + 4,
            **filesystem.config_kwargs,
        }
        filesystem.connect()  # before racing requests each open one
        return filesystem, root

    def _list_objects(self, filesystem: Any, **query: str) -> Any:
        return self._await(filesystem, filesystem._call_s3("list_objects_v2", **query))

    def _page(
        self, filesystem: Any, bucket: str, prefix: str, after: str, token: str | None
    ) -> _Page:
        start = {"ContinuationToken": token} if token else {}
        if after and not token and not bucket.endswith(_DIRECTORY_BUCKETS):
            start = {"StartAfter": prefix + after}
        reply = self._list_objects(filesystem, Bucket=bucket, Prefix=prefix, **start)
        self.clock_lead = _lead_of(reply["ResponseMetadata"]["HTTPHeaders"].get("date"))
        page = [
            Listed(item["Key"], item["Size"], item["LastModified"].timestamp())
            for item in reply.get("Contents", ())
        ]
        return page, reply.get("NextContinuationToken")

    def _translate(self, error: Exception) -> Exception:
        from botocore.exceptions import ClientError

        cause: Any = error if isinstance(error, ClientError) else error.__cause__  # s3fs wraps it
        reply = cause.response if isinstance(cause, ClientError) else {}
        code, message = (reply.get("Error", {}).get(part) or "" for part in ("Code", "Message"))
        reason = " ".join(f"{code}: {message}".split()).strip(":. ")
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        kind = type(error).__name__
        if code == "NoSuchBucket":
            return self._no_bucket()
        if code == "NoSuchKey" or status == 404:
            return FileNotFoundError()
        if status == 412:
            return FileExistsError()
        if status == 416:
            return EOFError()
        if status == 501:
            return UnsupportedError(
                f"the server lacks a feature ({reason})",
                "if it is checksums, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required",
            )
        if code == "RequestTimeTooSkewed":
            return self._skewed_clock()
        if code in _UNUSABLE_KEY:
            return RefusedError(
                f"the SSE-KMS key cannot be used ({reason})",
                f"check that it exists in the bucket's region and is enabled, and {_KEY_REMEDY}",
            )
        if code == "AccessDenied" and cause.operation_name == "PutObject":
            # A policy that demands encryption has no code of its own.
            remedy = f"{self.credentials_remedy}; {_ENCRYPTION_REMEDY}"
            return DeniedError(f"access denied ({reason})", remedy)
        if status in (401, 403) or "Token" in code or "Credential" in kind or "Token" in kind:
            return self._denied(reason or error)
        if kind in ("ParamValidationError", "ProfileNotFound") or code == "InvalidBucketName":
            return RefusedError(" ".join(str(error).split()), "correct the URL or AWS settings")
        return super()._translate(error)


class PlainS3Backend(S3Backend):
    """The usual way to S3. Only options that it does not know call for s3fs."""

    takes_a_loop = False

    def write(self, name: str, data: bytes) -> None:
        # Closing the body ends a request that we have stopped waiting for, and frees its bytes.
        with io.BytesIO(data) as body:
            self._request("pipe_file", name, len(data), body)

    def _open(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        from syncd.store.backends.plain_s3 import PlainS3FileSystem

        limits = self._limits
        # Ours apply first. These end the threads that we have left behind.
        silence = limits.timeout + limits.chunk_size / limits.slowest_rate
        config = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 2 * limits.concurrency + 4,
            "connect_timeout": silence,
            "read_timeout": silence,
        }
        return PlainS3FileSystem(config, **options), PlainS3FileSystem._strip_protocol(self._url)

    def _list_objects(self, filesystem: Any, **query: str) -> Any:
        return self._call(partial(filesystem.client.list_objects_v2, **query))


def gcs_filesystem(options: Mapping[str, Any]) -> Any:
    """One that heeds the proxy variables, as the other clouds' libraries do unasked."""
    from fsspec.config import apply_config

    # The registered subclass first asks for the bucket's layout, over gRPC.
    from gcsfs.core import GCSFileSystem

    options = apply_config(GCSFileSystem, dict(options))
    # Only if need be, since aiohttp then also looks into ~/.netrc for each request.
    session = {"trust_env": bool(getproxies()), **(options.get("session_kwargs") or {})}
    return GCSFileSystem(**{**options, "session_kwargs": session})


class GcsBackend(_BucketBackend):
    credentials_remedy = (
        "check the Google credentials (GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth "
        "application-default login`) and that they have the role Storage Object User there"
    )

    def _open(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        filesystem = gcs_filesystem(options)
        # Its own retries have no setting, and would hide the cause until our time-out.
        if once := getattr(type(filesystem)._request, "__wrapped__", None):
            filesystem._request = partial(once, weakref.proxy(filesystem))
        return filesystem, filesystem._strip_protocol(self._url)

    def _page(
        self, filesystem: Any, bucket: str, prefix: str, after: str, token: str | None
    ) -> _Page:
        query = {"prefix": prefix, "startOffset": prefix + after, "pageToken": token}
        headers, body = self._await(filesystem, filesystem._call("GET", "b/{}/o", bucket, **query))
        self.clock_lead, reply = _lead_of(headers.get("Date")), json.loads(body)
        page = [
            Listed(
                item["name"],
                int(item["size"]),
                datetime.fromisoformat(item["timeCreated"]).timestamp(),
            )
            for item in reply.get("items", ())
        ]
        return page, reply.get("nextPageToken")

    def _translate(self, error: Exception) -> Exception:
        status = getattr(error, "code", None)
        if status == 416:
            return EOFError()
        from_auth = type(error).__name__ in ("RefreshError", "DefaultCredentialsError")
        if status == 401 or from_auth or str(error).startswith("Forbidden"):
            return self._denied(str(error).splitlines()[-1])
        return super()._translate(error)


class AzureBackend(_BucketBackend):
    credentials_remedy = (
        "check the Azure credentials (AZURE_STORAGE_CONNECTION_STRING, or "
        "AZURE_STORAGE_ACCOUNT_NAME with `az login`) and that they have the role Storage Blob "
        "Data Contributor there"
    )

    def _open(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        filesystem, root = super()._open(options)
        filesystem.max_concurrency = 1  # a chunk is one request
        with contextlib.suppress(AttributeError):  # as for GCS; the first retry would wait 15 s
            filesystem.service_client._config.retry_policy.total_retries = 0
        return filesystem, root

    def _page(
        self, filesystem: Any, bucket: str, prefix: str, after: str, token: str | None
    ) -> _Page:
        def note_clock(reply: Any) -> None:
            self.clock_lead = _lead_of(reply.http_response.headers.get("Date"))

        async def fetch() -> _Page:
            container = filesystem.service_client.get_container_client(bucket)
            blobs = container.list_blobs(name_starts_with=prefix, raw_response_hook=note_clock)
            pages = blobs.by_page(token)
            page = [
                Listed(blob.name, blob.size, blob.last_modified.timestamp())
                async for blob in await anext(pages)
            ]
            return page, pages.continuation_token

        return self._await(filesystem, fetch())

    def _translate(self, error: Exception) -> Exception:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
        code = getattr(cause, "error_code", None)
        status = getattr(cause, "status_code", None)
        if code == "ContainerNotFound":
            return self._no_bucket()
        if status == 416:
            return EOFError()
        if code == "AuthenticationFailed" and _skew_of(cause) > _GREATEST_SKEW:
            return self._skewed_clock()  # a wrong key has the same code
        if status in (401, 403) or type(error).__name__ == "ClientAuthenticationError":
            return self._denied(str(error).partition("\n")[0])
        return super()._translate(error)


def _skew_of(error: Any) -> float:
    return abs(_lead_of(error.response.headers.get("Date")))


def _lead_of(date: str | None) -> float:
    """Of the clock that wrote a Date header just now."""
    try:
        return parsedate_to_datetime(date or "").timestamp() - time.time()
    except ValueError:
        return 0
