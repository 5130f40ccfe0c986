"""Servers on loopback for the tests of stores: SeaweedFS, MinIO, nginx, a proxy that misbehaves on demand, and a hub."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

KEY, SECRET = "trainer", "s3cret/of+the=trainer"


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def installed(program):
    if not os.environ.get("PT2KIT_SERVERS"):
        pytest.skip("PT2KIT_SERVERS is not set to the prefix that scripts/test-servers prints")
    return f"{os.environ['PT2KIT_SERVERS']}/{program}"


@contextlib.contextmanager
def running(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def seaweed(home):
    """Yields the port of an S3 store with the bucket `models`. Whoever signs nothing may read, and not list."""
    identities = [
        {"name": "trainer", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
        {"name": "anonymous", "actions": ["Read:models"]},
    ]
    (home / "users.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for kind in ("", ".grpc") for part in ("s3", "filer", "master", "volume")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [installed("bin/weed"), "server", "-s3", f"-dir={home}", f"-s3.config={home}/users.json"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=60", *(f"-{name}={port}" for name, port in ports.items())]

    def can_put(path, body):
        with contextlib.suppress(OSError), contextlib.closing(connect(ports["filer.port"])) as filer:
            filer.request("PUT" if body else "POST", path, body)
            return filer.getresponse().status < 300

    with running(command, cwd=home, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_for(lambda: can_put("/buckets/models/", b"") and can_put("/buckets/models/ready", b"x" * 9999))
        wait_for(lambda: is_listening(ports["s3.port"]))
        yield ports["s3.port"], lambda key, body: can_put(f"/buckets/models/{key}", body)


def signed_request(port, method, path, body=b"", *headers):
    """Sends a request that curl signs, and returns the reply's body."""
    command = [
        installed("bin/curl"),
        "-sS",
        "--fail-with-body",
        "--noproxy",
        "*",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
    ]
    command += ["-u", f"{KEY}:{SECRET}", "-X", method, "--data-binary", "@-", *(f"-H{header}" for header in headers)]
    return subprocess.run(
        [*command, f"http://127.0.0.1:{port}{path}"], input=body, check=True, capture_output=True
    ).stdout


@contextlib.contextmanager
def minio(home):
    """Yields as `seaweed` does."""
    (port,) = free_ports(1)
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off", "CALLHOME_ENABLE": "off"}
    environment = {"HOME": str(home), "MINIO_CI_CD": "on"} | {
        f"MINIO_{name}": value for name, value in settings.items()
    }
    command = [installed("bin/minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}", str(home / "data")]

    def has_made_bucket():
        with contextlib.suppress(subprocess.CalledProcessError):
            return signed_request(port, "PUT", "/models") == b""

    with running(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_for(has_made_bucket)
        reading = {"Effect": "Allow", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::models/*"}
        allow_anyone(port, "models", [reading])
        yield port, lambda key, body: signed_request(port, "PUT", f"/models/{key}", body)


def allow_anyone(port, bucket, statements):
    policy = {"Version": "2012-10-17", "Statement": [item | {"Principal": {"AWS": ["*"]}} for item in statements]}
    signed_request(port, "PUT", f"/{bucket}?policy=", json.dumps(policy).encode())


def connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=60)


@contextlib.contextmanager
def nginx(home, root):
    """Serves `root` on two ports, plainly and by TLS with the certificate home/cert.pem."""
    plain, secure = free_ports(2)
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([installed("bin/openssl"), *make.split(), *names], cwd=home, check=True, capture_output=True)
    (home / "users").write_text("reader:{PLAIN}open-sesame\n")
    spools = "".join(
        f"{kind}_temp_path {home}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (home / "nginx.conf").write_text(f"""
        user root; daemon off; master_process off; pid {home}/pid; events {{}}
        http {{
            {spools}
            log_format sizes '$body_bytes_sent'; access_log {home}/sizes sizes;
            server {{
                listen 127.0.0.1:{plain}; listen 127.0.0.1:{secure} ssl;
                ssl_certificate {home}/cert.pem; ssl_certificate_key {home}/key.pem;
                root {root};
                location /whole/ {{ alias {root}/; max_ranges 0; autoindex on; }}
                location /closed/ {{ alias {root}/; auth_basic closed; auth_basic_user_file {home}/users; }}
                location /signed/ {{ alias {root}/; if ($arg_token != "open-sesame") {{ return 403; }} }}
                location ~ ^/down/(.*) {{ return 302 http://127.0.0.1:{plain}/$1; }}
            }}
        }}""")
    with running([installed("sbin/nginx"), "-p", home, "-e", home / "errors", "-c", home / "nginx.conf"]):
        wait_for(lambda: is_listening(secure))
        yield f"http://127.0.0.1:{plain}", f"https://127.0.0.1:{secure}"


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = handle_any

    def reply(self, status, body=b"", headers=None, cut=False):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    def drop(self):
        self.close_connection = True

    def forward(self, port, without=(), path=None):
        """What the server behind the proxy answers, as the arguments of `reply`."""
        headers = {name: value for name, value in self.headers.items() if name not in ("Expect", *without)}
        with contextlib.closing(connect(port)) as upstream:
            upstream.request(self.command, path or self.path, self.body, headers)
            answer = upstream.getresponse()
            passed = ("etag", "content-range", "last-modified", "x-amz-delete-marker")
            return answer.status, answer.read(), {k: v for k, v in answer.getheaders() if k.lower() in passed}

    def serve(self, content, headers=None):
        if not self.headers["Range"]:
            return self.reply(200, content, headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        part = content[first : last + 1]
        self.reply(
            206, part, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(content)}"} | (headers or {})
        )

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Calls `answer(request)`, which a test may replace."""

    request_queue_size = 64

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Request)
        self.answer, self.requests, self.url = answer, Log(), f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        pass


class Log(list):
    def append(self, request):
        super().append((request.command, request.path, request.headers))


@contextlib.contextmanager
def hub(commits, token=None):
    """The replies of the hub for the repository team/model. `commits` maps each revision to a hash and a folder."""

    def answer(request):
        parts = [unquote(part) for part in urlsplit(request.path).path.split("/")[1:]]
        is_api = parts[:2] == ["api", "models"]
        owner, name, _, revision, *path = parts[2:] if is_api else parts
        if (owner, name) != ("team", "model") or (token and request.headers["Authorization"] != f"Bearer {token}"):
            return request.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        found = commits.get(revision) or next((commit for commit in commits.values() if commit[0] == revision), None)
        if not found:
            return request.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        sha, folder = found[0], Path(found[1])
        if is_api:
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            return request.reply(200, json.dumps({"id": "team/model", "sha": sha, "siblings": files}).encode())
        file = folder.joinpath(*path)
        if not file.is_file():
            return request.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
        if file.suffix == ".json":
            return request.serve(file.read_bytes(), {"X-Repo-Commit": sha, "ETag": f'"{sha}"'})
        request.reply(
            302, headers={"X-Repo-Commit": sha, "Location": f"{storage.url}{file}?range={request.headers['Range']}"}
        )

    def serve_signed(request):
        path, query = urlsplit(request.path)[2:4]
        is_allowed = query in ("range=None", f"range={request.headers['Range']}")
        request.serve(Path(path).read_bytes()) if is_allowed else request.reply(403)

    with Server(serve_signed) as storage, Server(answer) as server:
        server.storage = storage
        yield server
