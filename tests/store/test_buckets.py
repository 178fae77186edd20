"""What buckets do that disks do not."""

import http.server
import itertools
import pickle
import threading
from types import SimpleNamespace

import pytest
from pyarrow import fs

from raydebias.errors import LeaseLostError, RunError
from raydebias.parallel import DistContext
from raydebias.store import folder, layout, lease
from raydebias.store.folder import Folder
from raydebias.trials.run import run_job
from tests.helpers import search


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Every s3:// and gs:// address leads to this folder. Only sleeping moves the clock that times its `writes`."""
    state = SimpleNamespace(now=1000.0, writes=[], path=tmp_path / "bucket")

    class Bucket(fs.SubTreeFileSystem):
        def open_output_stream(self, path, **options):
            state.writes.append((path, state.now))
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            return super().open_output_stream(path, **options)

    def sleep(seconds):
        state.now += seconds

    monkeypatch.setattr(folder, "_bucket", lambda *_: Bucket(str(tmp_path), fs.LocalFileSystem()))
    monkeypatch.setattr(
        folder, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: state.now, time=lambda: state.now)
    )
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.3)
    return state


def test_an_object_that_grows_between_head_and_get_is_read_whole(monkeypatch):
    versions = [b'{"done": 9}', b'{"done": 10, "of": 12}']

    class S3(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", len(versions[0]))
            self.end_headers()
            del versions[:-1]

        def do_GET(self):
            data = versions[0][: int(self.headers["Range"].partition("-")[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)

    with http.server.HTTPServer(("127.0.0.1", 0), S3) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = fs.S3FileSystem(
            anonymous=True, region="us-west-2", endpoint_override=f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr(folder, "_bucket", lambda *_: local)
        assert Folder.at("s3://bucket/study").read_json(layout.STATUS) == {"done": 10, "of": 12}
        server.shutdown()


def test_no_object_in_googles_bucket_is_written_twice_in_a_second(bucket, tmp_path):
    assert len(search(tmp_path, out="gs://bucket/study", search={"trials": 8}).trials) == 8
    for name in {name for name, _ in bucket.writes}:
        times = [time for path, time in bucket.writes if path == name]
        assert all(later - earlier >= 1 for earlier, later in itertools.pairwise(times)), name
    assert sum(name.endswith(layout.JOURNAL) for name, _ in bucket.writes) < 16


def test_a_search_that_lost_its_lease_changes_nothing_more_from_any_process(bucket, tmp_path):
    def contents():
        return {
            path: path.read_bytes() for path in bucket.path.rglob("*") if path.is_file() and "lease" not in path.name
        }

    def taken_over(job):
        for report in run_job(pickle.loads(pickle.dumps(job)), DistContext()):
            if job.kind == "trial" and not seen:
                Folder.at("s3://bucket/study").write_json(layout.LEASE, {"token": "another's"})
                bucket.now += 2
                seen.append(contents())
            yield report

    seen = []
    with pytest.raises(RunError, match="Another search took over") as caught:
        search(tmp_path, taken_over, out="s3://bucket/study")
    assert LeaseLostError in (type(caught.value), type(caught.value.__cause__)) and [contents()] == seen


def test_curves_reach_the_bucket_before_their_run_counts_as_finished(bucket, tmp_path):
    """A finished run is never repeated, so curves that reach the bucket later are lost to a kill."""
    search(tmp_path, out="s3://bucket/curves", search={"trials": 2})
    names = [name for name, _ in bucket.writes]
    result = next(at for at, name in enumerate(names) if name.endswith(layout.RESULT))
    assert len({name for name in names[:result] if "tfevents" in name}) == 3
    assert not [name for name in names[result:] if "tfevents" in name and "seed" not in name]


def test_an_object_whose_generation_has_just_gone_is_read_again(tmp_path, monkeypatch):
    faults = [FileNotFoundError()]

    class Gcs(fs.SubTreeFileSystem):
        def open_input_file(self, path):
            if faults:
                raise faults.pop()
            return super().open_input_file(path)

    (tmp_path / "lease").write_bytes(b"held")
    monkeypatch.setattr(folder, "_bucket", lambda *_: Gcs(str(tmp_path.parent), fs.LocalFileSystem()))
    assert [Folder.at(f"gs://{tmp_path.name}").read(name) for name in ("lease", "other")] == [b"held", None]
