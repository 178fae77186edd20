"""What buckets do that disks do not, through Arrow's own clients."""

import itertools
import os
import pickle
import signal
import threading
import time
from collections import defaultdict
from urllib.parse import unquote

import pytest

import raydebias
from raydebias.config.sections import DataSpec
from raydebias.errors import InputError, LeaseLostError, RunError
from raydebias.images.readers.choose import list_data
from raydebias.parallel import DistContext
from raydebias.store import bucket, folder, layout, locked_output
from raydebias.store.bucket import GoogleBucket
from raydebias.store.folder import Folder
from raydebias.trials.run import run_job
from tests.helpers import class_folders, cli, in_process, outcomes, search, shapes, space_file, write_rows
from tests.store.buckets import S3, Gcs

both = pytest.mark.parametrize("server", [S3, Gcs], indirect=True)
in_s3 = pytest.mark.parametrize("server", [S3], indirect=True)
in_gcs = pytest.mark.parametrize("server", [Gcs], indirect=True)


@pytest.fixture
def server(request, monkeypatch, tmp_path):
    monkeypatch.setattr(locked_output, "RENEW_SECONDS", 0.3)
    mock = request.param()
    with mock.running() as variables:
        for name, value in (variables | {"RAYDEBIAS_CACHE": str(tmp_path / "cache"), "HOME": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        mock.out = Folder.at(f"{mock.scheme}://bucket/study")
        yield mock
    bucket.bucket_at.cache_clear()


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def refuse_for(server, seconds, status=503):
    until = time.monotonic() + seconds
    server.before = lambda method, path: status if time.monotonic() < until else None


@both
def test_an_object_that_is_rewritten_while_it_is_read_comes_whole(server):
    versions = [bytes([length]) * length for length in range(1, 5)]
    waiting = iter(versions)
    server.put("study/lease", next(waiting))

    def rewrite(method, path):
        if data := next(waiting, None):
            server.put("study/lease", data)

    server.before = rewrite
    assert server.out.read("lease") in versions
    assert server.out.read("other") is None


@both
def test_ctrl_c_during_a_write_leaves_a_whole_object(server):
    server.out.write("journal", b"old")
    new = b"new" * 10**6
    sent = []

    def interrupt(method, path):
        if method in ("POST", "PUT") and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    server.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        server.out.write("journal", new)
    assert server.out.read("journal") == new


def test_ctrl_c_as_a_write_begins_leaves_none_that_could_overtake_a_later_one(monkeypatch):
    start, threads, written = threading.Thread.start, [], []

    def interrupted(thread):
        start(thread)
        threads.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(bucket.Bucket, "_write", lambda self, path, data: written.append(data))
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bucket.Bucket("s3://bucket").write("journal", b"stale", lambda: None)
    threads[0].join()
    assert not written


@pytest.mark.slow
@both
def test_a_search_outlasts_ten_seconds_of_errors(server, tmp_path, monkeypatch):
    monkeypatch.setattr(GoogleBucket, "write_interval", 0)

    def reports_of(job):
        if job.name.endswith("seed-1"):
            refuse_for(server, 10)
        return in_process(job)

    output = search(tmp_path, reports_of, out=server.out.location)
    assert outcomes(output) == outcomes(search(tmp_path / "disk")) and output.results[0]["error"] is None


@in_gcs
def test_an_outage_that_lasts_ends_with_the_buckets_error(server, monkeypatch):
    monkeypatch.setattr(bucket, "OUTAGE_SECONDS", 0.5)
    monkeypatch.setattr(GoogleBucket, "RETRY_SECONDS", 1)
    refuse_for(server, 1000)
    with pytest.raises(OSError, match="refused"):
        server.out.read("journal")


@in_gcs
def test_after_ctrl_c_in_an_outage_no_further_step_waits(server, monkeypatch):
    monkeypatch.setattr(GoogleBucket, "RETRY_SECONDS", 1)
    signals = [signal.SIGINT]

    def refuse_writes(method, path):
        if signals:
            os.kill(os.getpid(), signals.pop())
        return 503 if method == "POST" else None

    server.before = refuse_writes
    with pytest.raises(KeyboardInterrupt):
        server.out.write("journal", b"new")
    assert server.out.read("journal") is None
    with pytest.raises(OSError, match="refused"):
        server.out.write("status", b"stopped")


@both
def test_a_refusal_is_not_tried_again(server):
    requests = []
    server.before = lambda method, path: method != "TOKEN" and (requests.append(path) or 403)
    with pytest.raises(OSError, match=r"ACCESS_DENIED|PERMISSION_DENIED"):
        server.out.read("journal")
    assert len(requests) == 1


@pytest.mark.slow
@in_gcs
def test_missing_google_credentials_are_named(server, tmp_path):
    server.has_credentials = False
    result = cli("tune", "--space", space_file(tmp_path), "--out", server.out)
    assert result.exit_code == 1 and "gcloud auth application-default login" in result.stderr


@in_s3
def test_an_empty_journal_in_the_bucket_does_not_replace_the_heads_own(server, tmp_path):
    before = outcomes(search(tmp_path, out=server.out.location))
    server.put(f"study/{layout.JOURNAL}", b"")
    names = []
    output = search(
        tmp_path, lambda job: names.append(job.name) or in_process(job), server.out.location, search={"trials": 4}
    )
    assert outcomes(output)[:3] == before and [name for name in names if "trial" in name] == ["erm/trial-3"]


@pytest.mark.slow
@in_gcs
def test_a_search_in_googles_bucket_writes_no_object_twice_in_a_second(server, tmp_path):
    times = defaultdict(list)

    def note(method, path):
        if method == "POST":
            times[unquote(path).partition("name=")[2].partition("&")[0]].append(time.monotonic())

    server.before = note
    space = {"search": {"trials": 8}}
    assert outcomes(search(tmp_path, out=server.out.location, **space)) == outcomes(search(tmp_path / "disk", **space))
    for name, each in times.items():
        assert all(later - earlier >= 1 for earlier, later in itertools.pairwise(each)), name
    assert 0 < len(times[f"study/{layout.JOURNAL}"]) < 16


@in_s3
def test_a_takeover_gives_way_to_a_renewal_that_was_already_under_way(server, monkeypatch):
    monkeypatch.setattr(locked_output, "EXPIRY_SECONDS", 0)
    holder = {"token": "another's", "host": "first", "pid": 7}
    server.out.write_json(layout.LEASE, holder)
    write = locked_output.Lease._write

    def overtaken(self, out):
        write(self, out)
        server.out.write_json(layout.LEASE, holder)

    monkeypatch.setattr(locked_output.Lease, "_write", overtaken)
    with pytest.raises(InputError, match="process 7 on first"), locked_output.Lease(server.out):
        pass
    assert server.out.read_json(layout.LEASE) == holder


@in_s3
def test_a_search_that_lost_its_lease_changes_nothing_more_from_any_process(server, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LEASE_CHECK_SECONDS", 0)
    monkeypatch.setattr(locked_output.Lease, "_renew", lambda self: None)  # Only a stalled search is taken over.

    def contents():
        return {name: server.out.read(name) for name in server.out.files() if name != layout.LEASE}

    def taken_over(job):
        for report in run_job(pickle.loads(pickle.dumps(job)), DistContext()):
            if job.kind == "trial" and not seen:
                server.out.write_json(layout.LEASE, {"token": "another's"})
                seen.append(contents())
            yield report

    seen = []
    with pytest.raises(RunError, match="Another search took over") as caught:
        search(tmp_path, taken_over, out=server.out.location)
    assert LeaseLostError in (type(caught.value), type(caught.value.__cause__)) and [contents()] == seen


@in_s3
def test_curves_reach_the_bucket_before_their_run_counts_as_finished(server, tmp_path):
    """A finished run is never repeated, so curves that reach the bucket later are lost to a kill."""
    names = []
    server.before = lambda method, path: names.append(path.partition("?")[0]) if method == "PUT" else None
    search(tmp_path, out=server.out.location, search={"trials": 2})
    result = next(at for at, name in enumerate(names) if name.endswith(layout.RESULT))
    assert len({name for name in names[:result] if "tfevents" in name and "columns" not in name}) == 3
    assert not [name for name in names[result:] if "tfevents" in name and "seed" not in name]
    assert any(name.endswith(".columns") for name in names)


@pytest.mark.slow
@in_gcs
def test_a_busy_token_server_is_waited_for_and_a_refusal_is_not(server, monkeypatch):
    monkeypatch.setattr(GoogleBucket, "RETRY_SECONDS", 1)
    server.put("study/a", b"a")
    server.before = lambda method, path: 401 if method == "TOKEN" else None
    with pytest.raises(PermissionError, match="refused"):
        server.out.read("a")
    until = time.monotonic() + 2.5
    server.before = lambda method, path: 503 if method == "TOKEN" and time.monotonic() < until else None
    assert server.out.read("a") == b"a"


def upload(server, folder, prefix):
    for path in folder.rglob("*.*"):
        server.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


@pytest.mark.slow
@both
def test_photos_in_a_bucket_give_the_search_that_they_give_on_a_disk(server, tmp_path):
    labels = write_rows(tmp_path / "photos/labels.csv", shapes(tmp_path / "photos", each=30, tested=4))
    upload(server, tmp_path / "photos", "my photos")
    address = f"{server.scheme}://bucket/my photos"
    found = [
        search(tmp_path / name, data={"source": source, "max_images": None}, model={"backbone": "mlp"})
        for name, source in {"disk": str(labels), "bucket": f"{address}/labels.csv"}.items()
    ]
    assert outcomes(found[0]) == outcomes(found[1]) and found[0].results == found[1].results
    assert found[1].study["space"]["data"]["source"] == f"{address}/labels.csv"
    model = f"{found[1].path}/{found[1].results[0]['model']}"
    assert raydebias.predict(model, f"{address}/")[0]["path"] == f"{address}/0.png"
    assert [row["path"] for row in raydebias.predict(model, f"{address}/1.png")] == [f"{address}/1.png"]
    assert raydebias.evaluate(model, address, out=tmp_path / "scores")["images"] == 8


@both
def test_the_copy_follows_the_bucket_and_has_the_lists_beside_the_photos(server, tmp_path):
    names = class_folders(tmp_path / "set/images")
    (tmp_path / "set/splits").mkdir()
    (tmp_path / "set/splits/test.txt").write_text("cat/0.png\ndog/0.png\n")
    upload(server, tmp_path / "set", "set")
    server.put("set/images/../../../../escaped.png", b"")
    spec = DataSpec(source=f"{server.scheme}://bucket/set/images")
    assert list_data(spec).items == list_data(DataSpec(source=str(tmp_path / "set/images"))).items
    assert list_data(spec).of_split("test").names == ["cat/0.png", "dog/0.png"]
    assert not list(tmp_path.rglob("escaped.png"))

    Folder.at(spec.source).remove("dog/9.png")
    server.put("set/images/cat/1.png", (tmp_path / "set/images/cat/2.png").read_bytes() + b" ")
    asked = []
    server.before = lambda method, path: asked.append(unquote(path))
    again = list_data(spec)
    assert sorted(again.names) == sorted(set(names) - {"dog/9.png"})
    assert {name for name in names if any(name in path for path in asked)} == {"cat/1.png"}
    with pytest.raises(InputError, match="bucket/sets does not exist"):
        list_data(DataSpec(source=f"{server.scheme}://bucket/sets"))


@in_s3
def test_folder_markers_and_results_are_passed_over_and_a_doubled_slash_is_named(server, tmp_path):
    names = class_folders(tmp_path / "set")
    upload(server, tmp_path / "set", "set")
    server.put("set/cat", b"")
    server.put(f"set/train-erm/{layout.ACTIVITY}", b"{}")
    server.put("set/train-erm/effects.png", b"")
    spec = DataSpec(source=f"{server.scheme}://bucket/set")
    assert sorted(list_data(spec).names) == sorted(names)
    server.put("set/dog//20.png", b"")
    with pytest.raises(InputError, match="two slashes in a row"):
        list_data(spec)


@pytest.mark.slow
@both
def test_a_buckets_searches_are_listed(server, tmp_path):
    search(tmp_path, out=server.out.location, search={"trials": 1})
    server.put("photos/0.png", b"")
    (line,) = cli("searches", f"{server.scheme}://bucket").stdout.splitlines()[2:]
    assert line.startswith(server.out.location) and "finished" in line and "(erm)" in line


def test_a_file_that_windows_has_open_is_replaced_once_it_is_closed(tmp_path, monkeypatch):
    (path := tmp_path / "results.csv").write_text("old")
    refusal = PermissionError(13, "Access is denied")
    refusal.winerror = 5
    replace, refusals = type(path).replace, [refusal] * 3

    def refusing(self, target):
        if refusals:
            raise refusals.pop()
        replace(self, target)

    monkeypatch.setattr(type(path), "replace", refusing)
    monkeypatch.setattr(folder.time, "sleep", lambda seconds: None)
    folder.write_whole(path, b"new")
    assert path.read_text() == "new" and not refusals
