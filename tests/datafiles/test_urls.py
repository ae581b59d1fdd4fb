"""Arrow's S3 client against a minimal store on loopback."""

import http.server
import io
import threading
import urllib.parse

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.batch.scoring import NAMES, ROWS, predicted, scores, text_of

OBJECTS = {"day/1.csv": text_of(ROWS[:2]).encode(), "day/_SUCCESS": b"x"}


class Store(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        body, status = OBJECTS.get(urllib.parse.unquote(url.path).removeprefix("/bucket/")), 200
        if "list-type" in url.query:
            prefix = urllib.parse.parse_qs(url.query).get("prefix", [""])[0]
            keys = [key for key in OBJECTS if key.startswith(prefix)]
            folders = {prefix + key[len(prefix) :].split("/")[0] for key in keys} - set(keys)
            shallow = "delimiter" in url.query
            files = [key for key in keys if not (shallow and "/" in key[len(prefix) :])]
            items = "".join(f"<Contents><Key>{key}</Key><Size>{len(OBJECTS[key])}</Size></Contents>" for key in files)
            items += "".join(
                f"<CommonPrefixes><Prefix>{name}/</Prefix></CommonPrefixes>" for name in folders if shallow
            )
            body = f"<ListBucketResult><KeyCount>{len(keys)}</KeyCount>{items}</ListBucketResult>".encode()
        elif body is None:
            body, status = b"", 404
        elif wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            body, status, span = body[first : last + 1], 206, f"bytes {first}-{last}/{len(body)}"
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if status == 206:
            self.send_header("Content-Range", span)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    sink = io.BytesIO()
    pq.write_table(pa.table({name: [value] for name, value in zip(NAMES, ROWS[2], strict=True)}), sink)
    monkeypatch.setitem(OBJECTS, "day/2.parquet", sink.getvalue())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{server.server_port}"
        yield lambda path: f"s3://user:secret@bucket/{path}?{options}"
        server.shutdown()


@pytest.mark.parametrize(("path", "rows"), [("day/1.csv", ROWS[:2]), ("day", ROWS), ("day/*.parquet", ROWS[2:])])
def test_a_file_a_folder_and_a_glob(score, ctr, url, path, rows):
    run = score(ctr, url(path), "-")
    assert run.status == 0, run.err
    np.testing.assert_array_equal(scores(run.out), predicted(ctr, rows))


def test_partitions_and_table_logs(score, ctr, url, monkeypatch):
    monkeypatch.setitem(OBJECTS, "lake/C2=00000123/1.csv", text_of([ROWS[0][:4]]).encode())
    run = score(ctr, url("lake"), "-")
    assert run.status == 0, run.err
    assert scores(run.out) == predicted(ctr, ROWS[:1])
    monkeypatch.setitem(OBJECTS, "lake/_delta_log/0.json", b"{}")
    for path in ("lake", "lake/C2=00000123", "lake/*/*.csv"):
        assert "bucket/lake is a Delta Lake table" in score(ctr, url(path), "-").err


def test_messages_leave_out_credentials(score, ctr, url):
    for location in (url("absent"), url("day").replace("s3", "nothing"), url("day") + "&unknown=1"):
        run = score(ctr, location, "-")
        assert "://bucket/" in run.err
        assert "secret" not in run.err
