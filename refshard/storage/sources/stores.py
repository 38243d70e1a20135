"""S3, Google Cloud Storage and the Hub, whose answers name the version of the file with no further request."""

import posixpath
from typing import Any

from refshard.storage.sources.connection import Connection
from refshard.storage.sources.ranges import Fetched, checked_range, range_headers
from refshard.storage.sources.remote import RemoteFolder
from refshard.storage.sources.source import Span
from refshard.storage.sources.versions import Version


class S3Folder(RemoteFolder):
    def _get_range(self, span: Span) -> Fetched:
        from fsspec.asyn import sync

        files = self._connection.files
        bucket, key, version = files.split_path(self._path(posixpath.normpath(span.file)))
        options = files.req_kw | ({"VersionId": version} if version else {})
        answer = files.call_s3("get_object", Bucket=bucket, Key=key, Range=range_headers(span)["Range"], **options)
        total = answer.get("ContentRange", "").rpartition("/")[2]
        data = sync(files.loop, _read_and_close, answer["Body"])
        if not total.isdecimal():  # A proxy may have answered in its place.
            headers = {"Content-Type": answer.get("ContentType", ""), "Content-Length": str(len(data))}
            data = checked_range(span, self.size(span.file), 200, headers, data).data
        return Fetched(data, Version.of(answer, int(total) if total.isdecimal() else None))


async def _read_and_close(body: Any) -> bytes:
    try:
        data: bytes = await body.read()
    finally:
        body.close()
    return data


class GoogleFolder(RemoteFolder):
    def _get_range(self, span: Span) -> Fetched:
        if self._entries[span.file].get("storageClass") == "RAPID":  # gcsfs reads a zonal bucket over gRPC.
            return super()._get_range(span)
        files = self._connection.files
        url = files.url(self._path(posixpath.normpath(span.file)))
        headers, body = files.call("GET", url, headers={"Range": range_headers(span)["Range"]})
        # An object's type is whatever its writer said, and its ETag here is not the one in the listing.
        fields = {name: headers.get(name, "") for name in ("Content-Range", "Content-Length")}
        fields["generation"] = headers.get("x-goog-generation", "")
        return checked_range(span, self.size(span.file), 200, fields, body)


class HubFolder(RemoteFolder):
    """Read at the commit that the revision named when it was opened, so a later push changes nothing."""

    @classmethod
    def open(cls, connection: Connection, path: str) -> tuple[RemoteFolder, str | None] | None:
        pinned = connection.ask(_at_commit, connection.files, path)
        return super().open(connection, pinned) if pinned else RemoteFolder.open(connection, path)

    def _get_range(self, span: Span) -> Fetched:
        from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

        files = self._connection.files
        headers = build_hf_headers(token=files.token) | range_headers(span)
        url = files.url(self._path(posixpath.normpath(span.file)))
        answer = get_session().get(url, headers=headers, timeout=self._connection.timeout)
        fetched = checked_range(span, self.size(span.file), answer.status_code, answer.headers, answer.content)
        return Fetched(fetched.data, Version.of(self._entries[span.file], fetched.version.size))


def _at_commit(files: Any, path: str) -> str | None:
    """`path` with a commit for its revision. None for a bucket, which has no commits, and for what does not exist."""
    from huggingface_hub import HfApi

    try:
        found = files.resolve_path(path)
    except FileNotFoundError:
        return None
    if not hasattr(found, "repo_id"):
        return None
    api = HfApi(endpoint=files.endpoint, token=files.token)
    commit = api.repo_info(found.repo_id, revision=found.revision, repo_type=found.repo_type).sha
    prefix = "" if found.repo_type == "model" else f"{found.repo_type}s/"
    return commit and f"{prefix}{found.repo_id}@{commit}/{found.path_in_repo}"
