"""A stand-in for the Hugging Face Hub on loopback, with one repository and the faults that the real one has."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY = "team/tiny"
HANG, DROP = "hang", "drop"
GATED = 401, {"X-Error-Code": "GatedRepo"}, b""


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches = {}, {}
        self.downloaded = set()
        self.requests = []  # Each as "METHOD PATH".
        self.is_mirror = False  # Its record of the repository names a commit that it lacks, and a 404 gives no reason.
        self.closing = threading.Event()
        self._faults = []
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": None,
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def fail(self, pattern, answer, *, after=0, times=10**6):
        """Requests that match get this status or whole answer, or else HANG or DROP."""
        answer = (answer, {}, b"") if isinstance(answer, int) else answer
        self._faults.append((pattern, iter([None] * after + [answer] * times)))

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def answer(self, method, path):
        self.requests.append(request := f"{method} {path}")
        for pattern, answers in self._faults:
            if re.search(pattern, request) and (answer := next(answers, None)):
                return answer
        found = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}(?:/(resolve|tree|revision)/([^/]+)/?(.*))?", path)
        if not found:
            return GATED if "gated" in path else self._not_found("RepoNotFound")
        route, revision, name = found.groups()
        commit = self.branches.get(revision or "main", revision)
        if commit not in self.commits:
            return self._not_found("RevisionNotFound")
        files = self.commits[commit]
        if route == "resolve":
            if name not in files:
                return self._not_found("EntryNotFound")
            self.downloaded |= {name} if method == "GET" else set()
            return 200, {"X-Repo-Commit": commit, "ETag": _digest(files[name])}, files[name]
        if route == "tree":
            tree = [{"type": "file", "path": n, "size": len(b), "oid": _digest(b)} for n, b in files.items()]
            return 200, {}, json.dumps(tree).encode()
        about = {"id": REPOSITORY, "sha": "f" * 40 if self.is_mirror else commit}
        return 200, {}, json.dumps(about | {"siblings": [{"rfilename": each} for each in files]}).encode()

    def _not_found(self, code):
        return 404, {} if self.is_mirror else {"X-Error-Code": code}, b""


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answer = self.server.answer(self.command, self.path.partition("?")[0])
        if answer == HANG:
            self.server.closing.wait()
        if answer in (HANG, DROP):
            return
        status, headers, body = answer
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
