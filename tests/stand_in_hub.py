"""A stand-in for the Hugging Face hub, on loopback. It has models and data sets."""

import contextlib
import dataclasses
import hashlib
import http.server
import json
import re
import threading
import urllib.parse
from pathlib import Path

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest

_API = re.compile(r"/api/(?P<kind>model|dataset)s/(?P<name>[^/]+/[^/]+)(/(?P<verb>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"(/(?P<kind>dataset)s)?/(?P<name>[^/]+/[^/]+)/(?P<verb>resolve)/(?P<revision>[^/]+)")


@dataclasses.dataclass
class _Repository:
    access: str
    branches: dict = dataclasses.field(default_factory=dict)
    commits: dict = dataclasses.field(default_factory=dict)


class Hub:
    def __init__(self, patch):
        self.downloads = []  # The path of each file whose bytes were sent.
        self.status = None  # If set, every request gets it.
        self.stale_commit = None  # If set, listings name it, as those of a mirror may.
        self._patch, self._repositories = patch, {}

    def add(self, name, files, *, kind="model", access="public", branch="main"):
        """Commits a folder, or a mapping of paths to bytes or text. `access` may be "gated" or "private"."""
        if isinstance(files, Path):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        files = {path: data.encode() if isinstance(data, str) else data for path, data in sorted(files.items())}
        commit = _hash(repr([(path, _hash(data)) for path, data in files.items()]).encode())
        repository = self._repositories.setdefault((kind, name), _Repository(access))
        repository.access, repository.branches[branch], repository.commits[commit] = access, commit, files
        return commit

    def go_offline(self):
        """As HF_HUB_OFFLINE=1 does."""
        self._patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def answer(self, method, url):
        """The status, the headers and the body. As on the real hub, a gated repository's listing is open to all."""
        path = urllib.parse.urlsplit(url).path
        asked = _API.match(path) or _FILE.match(path)
        if self.status or not asked:
            return self.status or 404, {}, b""
        repository = self._repositories.get((asked["kind"] or "model", asked["name"]))
        if repository is None or repository.access == "private":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if repository.access == "gated" and asked["verb"] == "resolve":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        revision = urllib.parse.unquote(asked["revision"] or "main")
        commit = repository.branches.get(revision, revision)
        if commit not in repository.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, inside = repository.commits[commit], urllib.parse.unquote(path[asked.end() + 1 :])
        if asked["verb"] == "resolve":
            if inside not in files:
                return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
            self.downloads += [inside] * (method == "GET")
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{_hash(files[inside])}"'}, files[inside]
        if asked["verb"] == "tree":
            return 200, {}, json.dumps(_tree(files, inside, "recursive=true" in url.lower())).encode()
        siblings = [
            {"rfilename": name} | ({"size": len(data), "blobId": _hash(data)} if "blobs=true" in url.lower() else {})
            for name, data in files.items()
        ]
        gated, commit = repository.access == "gated" and "manual", self.stale_commit or commit
        return 200, {}, json.dumps({"id": asked["name"], "sha": commit, "gated": gated, "siblings": siblings}).encode()


def _hash(data):
    return hashlib.sha1(data).hexdigest()


def _tree(files, folder, recursive):
    entries = {str(up): {"type": "directory", "oid": "0" * 40} for name in files for up in Path(name).parents[:-1]}
    entries |= {name: {"type": "file", "oid": _hash(data), "size": len(data)} for name, data in files.items()}
    depth = None if recursive else 1
    return [entry | {"path": name} for name, entry in entries.items() if Path(folder) in Path(name).parents[:depth]]


@contextlib.contextmanager
def serving(home):
    """Points the hub's client at the stand-in, here and in child processes, with its cache in `home` and no token."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        hub, address, constants = Hub(patch), f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            patch.delenv(name, raising=False)
        for name, path in {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_TOKEN_PATH": home / "token"}.items():
            patch.setenv(name, str(path))
            patch.setattr(constants, name, str(path))
        patch.setenv("HF_ENDPOINT", address)
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
