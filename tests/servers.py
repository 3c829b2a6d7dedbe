"""A loopback mock of OpenAI's host, a mirror or the Hub, with fault injection."""

import base64
import collections
import hashlib
import json
import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
REVISIONS = ("main", "v1", "refs/pr/1", "work/new")


class Server(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
            self.url = self.url.replace("http:", "https:")
        self.files = {}  # path -> bytes, for a plain mirror
        self.repos = {}  # name -> {"private": bool, "gated": bool, "files": {name: bytes}}
        self.faults = {}  # file name -> the faults to inject into its next GETs
        self.head_faults = {}  # the same for HEADs
        self.redirect = None  # "absolute", "relative", or the Server that stores the large files
        self.error_codes = True  # whether a 404 has X-Error-Code, which the Hub sends and a proxy does not
        self.lists_files = True
        self.serves_ranges = True
        self.sent_bytes = collections.Counter()  # file name -> bytes sent
        self.api_response = None  # bytes to send instead of a repository's metadata
        self.log = []  # (method, path, headers)
        self.uploads = {}
        self.stalled, self.closing = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore errors, since clients disconnect on purpose here."""

    def list_get_requests(self, name=""):
        return [headers for method, path, headers in self.log if method == "GET" and path.endswith(name)]

    def host_repo(self, repo, directory, private=False):
        files = {
            path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
        }
        self.repos[repo] = {"private": private, "files": files}


def create_self_signed_certificate(directory):
    """Return a self-signed certificate for 127.0.0.1, and its key."""
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=127.0.0.1"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def build_read_only_setup(directory):
    """Return code that makes `directory` read-only in its process. Permissions would not stop root."""
    return f"""
import errno, os, sys
def deny_writes(event, arguments):
    is_write = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    is_new_directory = event == "os.mkdir" and not os.path.exists(arguments[0])
    if is_write or is_new_directory or event in ("os.rename", "os.remove", "os.rmdir", "os.symlink", "os.utime"):
        if any(str(path).startswith({str(directory)!r}) for path in arguments[:2]):
            raise OSError(errno.EROFS, "Read-only file system", str(arguments[0]))
sys.addaudithook(deny_writes)
"""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def parse_request(self):
        parsed = super().parse_request()
        self.route = unquote(urlsplit(self.path).path)
        self.server.log.append((self.command, self.route, dict(self.headers)))
        return parsed

    def send_reply(self, status, body=b"", headers=(), length=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body) if length is None else length, **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_not_found(self, status, code, headers=()):
        if self.server.error_codes:
            return self.send_reply(status, {"error": code}, {"X-Error-Code": code, **dict(headers)})
        self.send_reply(404, b"<?xml version='1.0'?><Error>BlobNotFound</Error>")

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        if self.route.startswith("/api/models/"):
            return self.send_repo_info(self.route.removeprefix("/api/models/").partition("/revision/")[0])
        faults = self.server.faults if self.command == "GET" else self.server.head_faults
        pending_faults = faults.get(self.route.rpartition("/")[2], [])
        fault = pending_faults.pop(0) if pending_faults else None
        if fault == "rate limit":
            return self.send_reply(429, b"slow down", {"RateLimit": '"resolvers";r=0;t=42'})
        if isinstance(fault, tuple):  # (status, headers)
            return self.send_reply(fault[0], b"refused", fault[1])
        if fault == "long retry-after":
            return self.send_reply(503, b"unavailable", {"Retry-After": 86400})
        if isinstance(fault, int):
            return self.send_reply(fault, b"busy", {"Retry-After": 0})
        if match := re.fullmatch("(/moved)?/(.+?)/resolve/([^/]+)/(.+)", urlsplit(self.path).path):
            return self.resolve_file(*(unquote(part) for part in match.groups("")), fault)
        if self.route not in self.server.files:
            return self.send_reply(404, b"<?xml version='1.0'?><Error>BlobNotFound</Error>")
        self.send_file(self.server.files[self.route], fault)

    def send_repo_info(self, name):
        if self.server.api_response is not None:
            return self.send_reply(200, self.server.api_response)
        if not self.server.lists_files:
            return self.send_reply(404)
        if not (repo := self.server.repos.get(name)):
            return self.send_reply(404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})
        siblings = [{"rfilename": file} for file in repo["files"]]
        self.send_reply(200, {"id": name, "private": repo.get("private"), "siblings": siblings, "sha": COMMIT})

    def resolve_file(self, moved, repo_name, revision, name, fault):
        """Respond to a request for a repository's file as the Hub does."""
        redirect = self.server.redirect
        if redirect == "absolute" and not moved:
            return self.send_reply(308, headers={"Location": f"{self.server.url}/moved{self.path}"})
        if not (repo := self.server.repos.get(repo_name)):
            return self.send_not_found(401, "RepoNotFound")
        if repo.get("gated"):
            return self.send_not_found(403, "GatedRepo")
        if revision not in (*REVISIONS, COMMIT):
            return self.send_not_found(404, "RevisionNotFound")
        if (data := repo["files"].get(name)) is None:
            return self.send_not_found(404, "EntryNotFound", {"X-Repo-Commit": COMMIT})

        is_large = name.endswith((".safetensors", ".bin", ".gguf", ".pth", ".distcp"))
        digest = (hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()
        if redirect in (None, "absolute") or not is_large:
            return self.send_file(data, fault, {"X-Repo-Commit": COMMIT, "ETag": f'"{repo.get("etag", digest)}"'})
        storage = self.server if redirect == "relative" else redirect
        path = f"/storage/{digest}/{name}"
        storage.files[path] = data
        location = path if redirect == "relative" else f"{storage.url}{path}?signature=1"
        linked = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(data)}
        self.send_reply(302, headers={"Location": location, **linked})

    def send_file(self, data, fault, extra_headers=()):
        request = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        is_range = request and fault != "ignore range" and self.server.serves_ranges
        start, stop = (int(request[1]), int(request[2] or len(data) - 1) + 1) if is_range else (0, len(data))
        body = {"corrupt": bytes(len(data)), "html": b"<html>Sign in</html>"}.get(fault, data)[start:stop]
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"} if is_range else {}
        headers |= dict(extra_headers)
        sent = body[: len(body) // 2] if fault in ("truncate", "stall") else body
        if self.command == "GET":
            self.server.sent_bytes[self.route.rpartition("/")[2]] += len(sent)
        self.send_reply(206 if is_range else 200, sent, headers, len(body))
        if fault == "stall":
            self.server.stalled.set()
            self.server.closing.wait(30)

    def do_PUT(self):
        self.server.uploads[self.route[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_reply(200)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.route == "/api/validate-yaml":
            return self.send_reply(200, {})
        if self.route == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            private = request.get("private") or request.get("visibility") == "private"
            status = 409 if name in self.server.repos else 200
            self.server.repos.setdefault(name, {"private": private, "files": {}})
            return self.send_reply(status, {"url": f"{self.server.url}/{name}"})
        if self.route.endswith("/preupload/main"):
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return self.send_reply(
                200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
            )
        if self.route.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            objects = [item | {"actions": {"upload": {"href": f"{self.server.url}/{item['oid']}"}}} for item in objects]
            return self.send_reply(200, {"transfer": "basic", "objects": objects})
        name = re.fullmatch("/api/models/(.+)/commit/main", self.route)[1]
        files = self.server.repos[name]["files"]
        for kind, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self.server.uploads[value["oid"]]
                )
        self.send_reply(200, {"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})
