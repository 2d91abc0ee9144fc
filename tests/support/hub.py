"""A stand-in for the Hugging Face Hub on loopback, which the real client can download from."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

COMMIT = "c" * 40


def use_hub(monkeypatch, address, home):
    """Points the Hub's client at an address and at a new home folder, in this process and in those that it starts."""
    monkeypatch.setenv("HF_ENDPOINT", address)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
    # In this process, the client has read those variables already.
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HOME", str(home))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    set_offline(monkeypatch, False)


def _digest(content):
    return hashlib.sha1(content).hexdigest()


def set_offline(monkeypatch, is_offline):
    monkeypatch.setenv("HF_HUB_OFFLINE", str(int(is_offline)))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)


@contextlib.contextmanager
def mock_hub(repos, faults=(), refuse=lambda method, path: None):
    """`repos` maps ids to folders. Gives the address, and a list of the files that get downloaded whole.

    In place of a folder there may be a mapping of commits to folders, whose last is the main branch.

    While `faults` holds "gated", files are refused. While it holds "cut", weights end early. While it holds
    "mirror", a request that names no revision is told of a commit that is not there, and no commit has a tree.

    `refuse` sees each request first, and may give a status and headers to answer it with.
    """
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if refusal := refuse(self.command, self.path):
                return self.reply(b"", *refusal)
            pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
            match = re.fullmatch(pattern, unquote(urlsplit(self.path).path))
            repo, action, revision, name = match.groups() if match else [None] * 4
            if repo not in repos:
                return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
            history = repos[repo] if isinstance(repos[repo], dict) else {COMMIT: repos[repo]}
            commit = list(history)[-1] if revision in (None, "main") else revision
            if commit not in history:
                return self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
            folder = history[commit]
            files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
            if action == "tree" and "mirror" in faults:
                return self.reply(b"", 404)
            if action == "tree":
                tree = [
                    {"type": "file", "path": path, "size": file.stat().st_size, "oid": _digest(file.read_bytes())}
                    for path, file in files.items()
                ]
                return self.reply(json.dumps(tree).encode())
            if action is None and "mirror" in faults:
                commit = "f" * 40
            if action != "resolve":
                info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
                return self.reply(json.dumps(info).encode())
            if "gated" in faults:
                return self.reply(b"", 401, {"X-Error-Code": "GatedRepo"})
            content = files[name].read_bytes()
            headers = {"ETag": f'"{_digest(content)}"', "X-Repo-Commit": commit}
            if "cut" in faults and name.endswith(".safetensors"):
                return self.reply(b"", 200, headers | {"Content-Length": len(content)})
            if first_bytes := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                return self.reply(content[: int(first_bytes[1]) + 1], 206, headers)
            if self.command == "GET":
                downloads.append(name)
            return self.reply(content, 200, headers)

        do_HEAD = do_GET

        def reply(self, body, status=200, headers=()):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloads
        finally:
            server.shutdown()
