"""Just enough of the Hub's HTTP interface, on loopback, for the real client to download from."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(
    r"(/api/models)?/(?P<repo>[^/]+/[^/]+)(/(?P<kind>revision|tree|resolve)/(?P<ref>[^/]+)(/(?P<name>.+))?)?"
)


@dataclass
class Repo:
    refs: dict = field(default_factory=dict)  # branch or commit -> (commit, {name: bytes})
    access: str = "public"  # or "gated" or "private", which need TOKEN


class Hub(ThreadingHTTPServer):
    TOKEN = "a-token-for-the-test-server"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.requests = []
        self.downloads = []  # (name, first byte)
        self.cuts = {}  # name -> how many more transfers to break off half way
        self.status = None  # answer everything with this
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo_id, files, *, branch="main", access="public"):
        """Commit a folder or a dict of contents, and return the commit's hash."""
        if not isinstance(files, dict):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        commit = digest(repr(sorted((name, digest(data)) for name, data in files.items())).encode())
        repo = self.repos.setdefault(repo_id, Repo(access=access))
        repo.refs[branch] = repo.refs[commit] = commit, files
        return commit

    @property
    def fetched(self):
        return {name for name, _ in self.downloads}

    def stop(self):
        self.shutdown()
        self.server_close()


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        repo = route and hub.repos.get(route["repo"])
        allowed = self.headers.get("Authorization") == f"Bearer {hub.TOKEN}"
        if hub.status:
            return self.reply(hub.status)
        if not repo or (repo.access == "private" and not allowed):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if (ref := unquote(route["ref"] or "main")) not in repo.refs:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = repo.refs[ref]
        if route["kind"] == "tree":
            tree = [
                dict(type="file", path=name, size=len(data), oid=digest(data)) for name, data in files.items()
            ]
            return self.reply(200, body=json.dumps(tree).encode())
        if route["kind"] != "resolve":
            info = dict(id=route["repo"], sha=commit, siblings=[{"rfilename": name} for name in files])
            return self.reply(200, body=json.dumps(info).encode())
        # As on the real Hub, a gated repository shows its listing to everyone.
        if repo.access == "gated" and not allowed:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if (name := unquote(route["name"])) not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.send_file(name, files[name], commit)

    do_HEAD = do_GET

    def send_file(self, name, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'}
        start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        cut = False
        if self.command == "GET":
            self.server.downloads.append((name, start))
            if cut := self.server.cuts.get(name, 0) > 0:
                self.server.cuts[name] -= 1
        self.reply(206 if start else 200, headers, data[start:], cut)

    def reply(self, status, headers=None, body=b"", cut=False):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass
