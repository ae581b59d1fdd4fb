"""`:digests`, against the xxhash package, in every row store."""

import base64

import numpy as np
import pytest
import xxhash

from cpu_tbe import TBE, Client, Model, Pruning, Table
from tests.backends.sharding.models import split
from tests.server.models import refused
from tests.serving import serving

KEYS = 9000  # more than a page of texts


@pytest.mark.parametrize("store", ["memory", *(pytest.param(x, marks=pytest.mark.slow) for x in ("ssd", "shards"))])
def test_pages_hold_each_rows_digest_and_key(store, tmp_path):
    weights, keys = np.random.default_rng(0).normal(size=(KEYS, 40)), [None, *(f"k{n}" for n in range(1, KEYS))]
    tables = [Table.from_float("plain", weights), Table.from_float("keyed", weights, keys=keys, fallback=0)]
    tables += [Table.from_float("pruned", weights[:1], pruning=Pruning.from_array([0, -1]))]
    (model := Model.from_tbe(TBE(tables))).save(tmp_path / "whole")
    if store == "shards":
        split(tmp_path / "whole", tmp_path / "sharded", "row", 2)
    change = {"plain": ([5], weights[:1]), "keyed": {"keys": ["new"], "rows": weights[:1], "delete": ["k7"]}}
    model.tbe.update(change)
    name, flags = "sharded" if store == "shards" else "whole", ["--ssd", "keyed=2x2"] * (store == "ssd")
    with serving(tmp_path / name, *flags, "--workers", 2) as server, Client(server.url, name) as client:
        client.update(change)
        for table in tables[:2]:
            pages = [client.digests(table.name)]
            while pages[-1]["next"]:
                pages.append(client.digests(table.name, pages[-1]["next"]))
            found = np.frombuffer(b"".join(base64.b64decode(page["digests"]) for page in pages), "<u8")
            assert found.tolist() == [xxhash.xxh64_intdigest(row) for row in table.packed()]
            assert {page["revision"] for page in pages} == {1}
        assert len(pages) == 2 and [key for page in pages for key in page["keys"]] == table.keys()
        assert client.digests("keyed", 2**62)["digests"] == ""
        refused(server.http.post(f"/v1/models/{name}:digests", json={"table": "pruned"}), 400, "invalid_input")
        refused(server.http.post(f"/v1/models/{name}:digests", json={"table": "other"}), 400, "unknown_name")
