"""A Hugging Face Hub on loopback, for the real client: commits, branches, tags, LFS, tokens and injected failures.

It has no Xet service, so a client that chooses Xet fails here. Import the `stand_in_hub` fixture, which points this
process and its children at the server, and ask for `hub`.
"""

import base64
import hashlib
import json
import re
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

WRITE_TOKEN, READ_TOKEN = "hf_standInWriteToken", "hf_standInReadToken"
USER = "ana"
LFS_SUFFIXES = (".safetensors", ".gguf", ".parquet", ".bin")
PART_SIZE = 100_000  # larger LFS files go in parts, as on the Hub
API = r"/api/(model|dataset)s/([^/]+/[^/]+)"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class RefusalError(Exception):
    def __init__(self, status, message, code=None):
        self.reply = status, {"error": message}, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)  # id -> {path: bytes}
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)

    def commit(self, files, branch="main"):
        """Move a branch to a new commit that holds exactly `files`."""
        self.branches[branch] = commit = git_id(uuid.uuid4().bytes)
        self.commits[commit] = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        return commit

    def resolve(self, revision):
        commit = self.branches.get(revision) or self.tags.get(revision) or revision
        if commit not in self.commits:
            raise RefusalError(404, "Invalid rev id", "RevisionNotFound")
        return commit

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.lfs, self.parts, self.requests, self.faults = {}, {}, {}, [], []

    def repository(self, name, kind="model"):
        """The repository of that name, made if need be."""
        return self.repositories.setdefault((kind, name), Repository())

    def fail(self, pattern, status, *, times=1, headers=None, after=False):
        """Answer requests whose "METHOD /path" matches with `status`; with `after`, once they have taken effect."""
        self.faults += [(pattern, status, headers or {}, after)] * times

    def seen(self, pattern):
        return [request for request in self.requests if re.search(pattern, request)]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        hub, request = self.server, f"{self.command} {urlsplit(self.path).path}"
        hub.requests.append(request)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        fault = next((fault for fault in hub.faults if re.search(fault[0], request)), None)
        if fault is None or fault[3]:
            status, body, headers = self.route(request)
        if fault is not None:
            hub.faults.remove(fault)
            status, body, headers = fault[1], b"<html>A gateway's error page</html>", fault[2]
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        for name, value in {"Content-Length": len(content), "Content-Type": kind, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, request):
        routes = {
            "GET /api/whoami-v2": self.whoami,
            "POST /api/validate-yaml": lambda: {},
            "POST /api/repos/create": self.create,
            f"GET {API}(?:/revision/(.+))?": self.info,
            f"GET {API}/refs": self.refs,
            f"GET {API}/tree/([^/]+)": self.tree,
            f"POST {API}/preupload/(.+)": self.preupload,
            f"POST {API}/commit/(.+)": self.commit,
            f"POST {API}/tag/(.+)": self.tag,
            r"POST /(.+)\.git/info/lfs/objects/batch": self.lfs_batch,
            r"PUT /lfs/(\w+)(?:/(\d+))?": self.lfs_put,
            r"POST /lfs/(\w+)": self.lfs_join,
            "(?:GET|HEAD) /(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)": self.download,
        }
        try:
            if self.token not in ("", WRITE_TOKEN, READ_TOKEN):
                raise RefusalError(401, "Invalid credentials in Authorization header")
            for pattern, handler in routes.items():
                if match := re.fullmatch(pattern, request):
                    reply = handler(*(group and unquote(group) for group in match.groups()))
                    return reply if isinstance(reply, tuple) else (200, reply, {})
            raise RefusalError(404, "The stand-in has no such route")
        except RefusalError as refusal:
            return refusal.reply

    def find(self, kind, name, write=False):
        repository = self.server.repositories.get((kind, name))
        if repository is None or (repository.private and not self.token):
            raise RefusalError(404 if self.token else 401, "Repository not found", "RepoNotFound")
        if write:
            self.check_writer(name)
        return repository

    def check_writer(self, name):
        if self.token != WRITE_TOKEN or not name.startswith(f"{USER}/"):
            raise RefusalError(403 if self.token else 401, "You don't have the rights to write here")

    def whoami(self):
        if not self.token:
            raise RefusalError(401, "Invalid username or password.")
        role = "write" if self.token == WRITE_TOKEN else "read"
        return {"name": USER, "orgs": [], "auth": {"type": "access_token", "accessToken": {"role": role}}}

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        self.check_writer(name)
        reply = {"url": f"{self.server.url}/{name}"}
        if ("model", name) in self.server.repositories:
            return 409, reply, {}
        repository = self.server.repository(name)
        repository.private = asked.get("visibility") == "private"
        repository.commit({".gitattributes": "*.safetensors filter=lfs\n"})
        return reply

    def info(self, kind, name, revision):
        repository = self.find(kind, name)
        return {"id": name, "sha": repository.resolve(revision or "main"), "private": repository.private}

    def refs(self, kind, name):
        def listed(refs, folder):
            return [{"name": ref, "ref": f"refs/{folder}/{ref}", "targetCommit": to} for ref, to in refs.items()]

        found = self.find(kind, name)
        # An annotated tag has an id of its own, which is not its commit's.
        tags = {tag: git_id(tag.encode()) for tag in found.tags}
        return {"branches": listed(found.branches, "heads"), "tags": listed(tags, "tags"), "converts": []}

    def tree(self, kind, name, revision):
        entries = []
        for path, content in self.find(kind, name).files(revision).items():
            entry = {"type": "file", "path": path, "size": len(content), "oid": git_id(content)}
            if path.endswith(LFS_SUFFIXES):
                pointer = {"oid": sha256(content), "size": len(content), "pointerSize": 130}
                entry |= {"oid": git_id(json.dumps(pointer).encode()), "lfs": pointer}
            entries.append(entry)
        folders = {entry["path"].rpartition("/")[0] for entry in entries} - {""}
        return entries + [{"type": "directory", "path": folder, "oid": git_id(b"")} for folder in folders]

    def download(self, dataset, name, revision, path):
        repository = self.find("dataset" if dataset else "model", name)
        if repository.gated and not self.token:
            raise RefusalError(401, "Access is restricted", "GatedRepo")
        if (content := repository.files(revision).get(path)) is None:
            raise RefusalError(404, "Entry not found", "EntryNotFound")
        return 200, content, {"X-Repo-Commit": repository.resolve(revision), "ETag": f'"{sha256(content)}"'}

    def preupload(self, kind, name, revision):
        ignored = self.find(kind, name, write=True).files(revision).get(".gitignore", b"").decode().split()
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(LFS_SUFFIXES) else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": path in ignored} for path in paths]}

    def lfs_batch(self, name):
        self.find("model", name, write=True)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.lfs:
                upload = {"href": f"{self.server.url}/lfs/{item['oid']}"}
                if item["size"] > PART_SIZE:
                    parts = range(1, -(-item["size"] // PART_SIZE) + 1)
                    upload["header"] = {"chunk_size": str(PART_SIZE)} | {str(n): f"{upload['href']}/{n}" for n in parts}
                item["actions"] = {"upload": upload}
        return {"objects": objects}

    def lfs_put(self, oid, part):
        if part is None:
            self.server.lfs[sha256(self.body)] = self.body
        else:
            self.server.parts[oid, int(part)] = self.body
        return 200, b"", {"ETag": sha256(self.body)}

    def lfs_join(self, oid):
        content = b"".join(self.server.parts[oid, part["partNumber"]] for part in json.loads(self.body)["parts"])
        self.server.lfs[sha256(content)] = content
        return {}

    def commit(self, kind, name, branch):
        repository = self.find(kind, name, write=True)
        files = dict(repository.files(branch))
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit") not in (None, repository.resolve(branch)):
                raise RefusalError(412, "A commit has happened since")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                if value["oid"] not in self.server.lfs:
                    raise RefusalError(422, "An LFS pointer points to a file that does not exist")
                files[value["path"]] = self.server.lfs[value["oid"]]
            elif key == "deletedFile" and files.pop(value["path"], None) is None:
                raise RefusalError(404, "A file with this name doesn't exist", "EntryNotFound")
        commit = repository.commit(files, branch)
        return {"commitOid": commit, "commitUrl": f"{self.server.url}/{name}/commit/{commit}"}

    def tag(self, kind, name, revision):
        repository, tag = self.find(kind, name, write=True), json.loads(self.body)["tag"]
        if tag in repository.tags:
            raise RefusalError(409, "Tag reference exists already")
        repository.tags[tag] = repository.resolve(revision)
        return {}


@pytest.fixture(name="hub")
def stand_in_hub(monkeypatch, tmp_path_factory):
    """A running stand-in, with empty caches and no token."""
    home = tmp_path_factory.mktemp("hf-home")
    with StandInHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("ALAMBIQUE_CACHE", str(home / "alambique"))
        # The client read its environment on import, so this process needs the constants as well.
        for name, value in {"HF_HUB_CACHE": home / "hub", "HF_TOKEN_PATH": home / "token"}.items():
            monkeypatch.setenv(name, str(value))
            monkeypatch.setattr(constants, name, str(value))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        yield server
        server.shutdown()
