"""S3 and compatible servers as a store. Endpoints and credentials are botocore's to find.

botocore never follows a redirect's Location, so credentials go to no other endpoint.
"""

import contextlib
import errno
import functools
import mmap
import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from restride._threads import Workers

PART_BYTES = 8 << 20
MAX_PARTS = 10_000
ATTEMPTS = 6
# These come while a body is being read, when botocore's own retries are over.
BROKEN_BODY = (
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    exceptions.ResponseStreamingError,
)
ERRNOS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.ESTALE}

_making_client = threading.Lock()
_uploaders = Workers(most=32)


@functools.lru_cache(4)
def _make_client(retries: bool, process: int, environment: tuple[Any, ...]) -> Any:
    session = botocore.session.get_session()
    attempts = (session.get_config_variable("max_attempts") or ATTEMPTS) if retries else 1
    config = Config(
        retries={"mode": "standard", "total_max_attempts": int(attempts)},
        connect_timeout=10,
        max_pool_connections=64,
        # A public bucket needs no credentials.
        signature_version=None if session.get_credentials() else UNSIGNED,
        # Many compatible servers lack the newer checksums. A payload is signed, which covers it.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return session.create_client("s3", config=config)


@contextlib.contextmanager
def _client(retries: bool = True) -> Iterator[Any]:
    try:
        settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
        with _making_client:
            client = _make_client(retries, os.getpid(), settings)
        yield client
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        said = error.response.get("Error", {})
        cause = f"{said.get('Message') or 'the server refuses'} ({said.get('Code') or status})"
        if status == 412:
            cause = "it changed while it was being read"
        raise OSError(ERRNOS.get(status, errno.EIO), cause) from error
    except exceptions.BotoCoreError as error:
        raise OSError(errno.EIO, " ".join(str(error).split())) from error


def _address(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


class _Object:
    def __init__(self, url: str) -> None:
        self._address = _address(url)
        if not self._address["Key"]:
            raise FileNotFoundError(errno.ENOENT, "a bucket is no file")
        with _client() as client:
            head = client.head_object(**self._address)
        self.size, self.version = head["ContentLength"], head["ETag"]

    def _fetch(self, client: Any, offset: int, size: int) -> bytes:
        wanted = f"bytes={offset}-{offset + size - 1}"
        answer = client.get_object(**self._address, Range=wanted, IfMatch=self.version)
        with contextlib.closing(answer["Body"]) as body:
            if answer["ContentLength"] != size:
                raise OSError(errno.EIO, f"the server does not give the range {wanted}")
            return bytes(body.read())

    def read(self, offset: int, size: int) -> bytes:
        with _client() as client:
            for _ in range(ATTEMPTS - 1):
                with contextlib.suppress(*BROKEN_BODY):
                    return self._fetch(client, offset, size)
            return self._fetch(client, offset, size)


class _Upload:
    def __init__(self, url: str, size: int, memory: int) -> None:
        self._address = _address(url)
        self._part_bytes = max(PART_BYTES, -(-size // MAX_PARTS))
        self._most_under_way = max(1, memory // self._part_bytes - 1)
        self._bytes_left = size
        self._part: mmap.mmap | None = None
        self._under_way: deque[Future[str]] = deque()
        self._tags: list[str] = []

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self._part is None:
                # A mapping is sent without a copy, and its memory is returned at once.
                self._part = mmap.mmap(
                    -1, min(self._part_bytes, self._bytes_left), mmap.MAP_PRIVATE
                )
            written = self._part.write(rest[: len(self._part) - self._part.tell()])
            rest = rest[written:]
            self._bytes_left -= written
            if self._bytes_left and self._part.tell() == len(self._part):
                self._send_part()

    def _take_part(self) -> mmap.mmap:
        part, self._part = self._part, None
        assert part is not None
        part.seek(0)
        return part

    def _wait_until(self, under_way: int) -> None:
        while len(self._under_way) > under_way:
            self._tags.append(self._under_way.popleft().result())

    def _send_part(self) -> None:
        if "UploadId" not in self._address:
            with _client() as client:
                begun = client.create_multipart_upload(**self._address)
            self._address["UploadId"] = begun["UploadId"]
        self._wait_until(self._most_under_way - 1)
        body = self._take_part()
        number = len(self._tags) + len(self._under_way) + 1
        sent: Future[str] = Future()

        def send() -> None:
            try:
                with _client() as client:
                    answer = client.upload_part(**self._address, PartNumber=number, Body=body)
                sent.set_result(answer["ETag"])
            except Exception as error:
                sent.set_exception(error)
            finally:
                body.close()

        self._under_way.append(sent)
        _uploaders.submit(send)

    def commit(self) -> None:
        if "UploadId" not in self._address:
            with _client() as client:
                client.put_object(
                    **self._address, Body=b"" if self._part is None else self._take_part()
                )
            return
        self._send_part()
        self._wait_until(0)
        parts = [{"PartNumber": i, "ETag": tag} for i, tag in enumerate(self._tags, 1)]
        with _client() as client:
            client.complete_multipart_upload(**self._address, MultipartUpload={"Parts": parts})

    def abort(self) -> None:
        if "UploadId" in self._address:
            with _client(retries=False) as client:
                client.abort_multipart_upload(**self._address)


class Store:
    open = _Object
    create = _Upload

    def list(self, url: str) -> Iterator[tuple[str, bool]]:
        address = _address(url)
        start = address["Key"] and address["Key"].rstrip("/") + "/"
        with _client() as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=address["Bucket"], Prefix=start, Delimiter="/"):
                for entry in page.get("Contents", ()):
                    yield entry["Key"].removeprefix(start), False
                for entry in page.get("CommonPrefixes", ()):
                    yield entry["Prefix"].removeprefix(start).removesuffix("/"), True

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError), _client() as client:
            client.delete_object(**_address(url))


plugin = Store()
