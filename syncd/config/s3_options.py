"""Whether an S3 store is reached through botocore alone, or needs s3fs."""

from collections.abc import Mapping
from typing import Any

_PLAIN = frozenset({"key", "secret", "token", "profile", "endpoint_url", "client_kwargs"})


def needs_s3fs(options: Mapping[str, Any] = {}) -> bool:
    """It does if these options, or fsspec's configuration, have one that only s3fs knows."""
    from fsspec.config import conf

    return not _PLAIN.issuperset([*options, *conf.get("s3", ()), *conf.get("s3a", ())])
