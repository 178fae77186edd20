"""Loopback servers for Arrow's own S3 and Google clients. A test can step in before any request."""

import contextlib
import http.server
import itertools
import json
import threading
import time
from urllib.parse import parse_qsl, unquote, urlsplit

from werkzeug.serving import make_server


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
    try:
        yield f"127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class Mock:
    def before(self, method, path):
        """A status to answer with instead, or None."""


class S3(Mock):
    """moto, with a bucket named `bucket`."""

    scheme = "s3"

    @contextlib.contextmanager
    def running(self):
        from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
        from moto.s3.models import s3_backends

        moto = DomainDispatcherApplication(create_backend_app)
        self.backend = s3_backends["123456789012"]["aws"]
        self.backend.create_bucket("bucket", "us-east-1")

        def application(request, respond):
            status = self.before(request["REQUEST_METHOD"], request["RAW_URI"])
            if not status:
                return moto(request, respond)
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(f"{status} {http.HTTPStatus(status).phrase}", [("Content-Length", "0")])
            return []

        with serving(make_server("127.0.0.1", 0, application, threaded=True)) as address:
            keys = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}
            yield keys | {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_DEFAULT_REGION": "us-east-1"}
        self.backend.reset()

    def put(self, name, data):
        self.backend.put_object("bucket", name, data)


class Gcs(Mock):
    """The part of Google's JSON API that Arrow calls. As there, a rewritten object's last generation is gone."""

    scheme = "gs"

    def __init__(self):
        self.objects = {}
        self.uploads = {}
        self.generations = itertools.count(1)
        self.has_credentials = True

    @contextlib.contextmanager
    def running(self):
        handler = type("Handler", (_GcsRequest,), {"gcs": self})
        with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as address:
            # The client asks a metadata server for a token. That is this server too.
            yield {"CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{address}", "GCE_METADATA_ROOT": address}

    def put(self, name, data):
        self.objects[name] = data, str(next(self.generations))

    def about(self, name):
        data, generation = self.objects[name]
        updated = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1.7e9 + int(generation)))
        return {"bucket": "bucket", "name": name, "size": str(len(data)), "generation": generation, "updated": updated}


class _GcsRequest(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/computeMetadata"):
            return self.token()
        status = self.gcs.before(self.command, self.path)
        if status:
            return self.send(status, {"error": {"code": status, "message": "refused"}})
        if url.path.startswith("/upload"):
            return self.upload(query, body)
        if url.path.endswith("/o"):
            return self.listing(query.get("prefix", ""), query.get("delimiter"))
        if "/o/" not in url.path:
            return self.send(200, {"name": "bucket"})
        return self.object(unquote(url.path.partition("/o/")[2]), query)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def listing(self, prefix, delimiter):
        names = sorted(name for name in list(self.gcs.objects) if name.startswith(prefix))
        deeper = {name for name in names if delimiter and delimiter in name.removeprefix(prefix)}
        folders = sorted({prefix + name.removeprefix(prefix).partition("/")[0] + "/" for name in deeper})
        self.send(200, {"items": [self.gcs.about(name) for name in names if name not in deeper], "prefixes": folders})

    def token(self):
        if status := self.gcs.before("TOKEN", ""):
            return self.send(status, {"error": "refused"})
        if not self.gcs.has_credentials:
            self.close_connection = True  # As off Google's cloud, where no metadata server answers.
            return
        account = {"email": "test@example.com", "scopes": []}
        self.send(200, account | {"access_token": "testing", "expires_in": 3600, "token_type": "Bearer"})

    def upload(self, query, body):
        if self.command == "POST":
            number = str(next(self.gcs.generations))
            self.gcs.uploads[number] = query["name"], bytearray()
            return self.send(200, {}, Location=f"http://{self.headers['Host']}/upload/session?id={number}")
        name, data = self.gcs.uploads[query["id"]]
        data += body
        if self.headers["Content-Range"].endswith("/*"):
            return self.send(308, b"", **({"Range": f"bytes=0-{len(data) - 1}"} if data else {}))
        self.gcs.put(name, bytes(data))
        return self.send(200, self.gcs.about(name))

    def object(self, name, query):
        data, generation = self.gcs.objects.get(name, (None, None))
        if data is None or query.get("generation", generation) != generation:
            return self.send(404, {"error": {"code": 404, "message": "No such object"}})
        if self.command == "DELETE":
            del self.gcs.objects[name]
            return self.send(204, b"")
        if query.get("alt") == "media":
            return self.send(200, data, **{"x-goog-generation": generation})
        return self.send(200, self.gcs.about(name))

    def send(self, status, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
