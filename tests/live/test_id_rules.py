"""An update never lands on another id's row because the mapping from raw values to rows changed."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import cpu_tbe
from cpu_tbe.live.diffing import write_diff
from cpu_tbe.model.definition import Definition
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe_server.protocols.http.errors import status_of
from tests.live.models import opened, save_words, values_of
from tests.serving import serving

LATER = {"producer": "p", "sequence": 2}
BUCKETS = {"ids": "bucket", "boundaries": [1.0, 2.0]}

# The model before and after, the updated row, and what the refusal says.
CHANGES = {
    "inserted": ({"words": "AC"}, {"words": "ABC"}, 1, "not just appended"),
    "reordered": ({"words": "AC"}, {"words": "CA"}, 0, "not just appended"),
    "removed": ({"words": "AC"}, {"words": "A"}, 1, "not just appended"),
    "appended": ({"words": "AC"}, {"words": "ACB"}, 1, None),
    "appended into a spare row": ({"words": "AC"}, {"words": "ACB"}, 2, "belonged to no value"),
    "still a spare row": ({"words": "AC"}, {"words": "ACB"}, 3, None),
    "padding row taken": ({"words": "AB", "padding": 2}, {"words": "ABC", "padding": 3}, 2, "padding values"),
    "padding row kept": ({"words": "AB", "padding": 3}, {"words": "ABC", "padding": 3}, 3, None),
    "padding row moved": ({"ids": "row", "padding": 0}, {"ids": "row", "padding": 3}, 0, "padding values"),
    "spare row made unknown": ({"words": "AC"}, {"words": "AC", "unknown": 3}, 3, "now stands for unknown"),
    "one more bucket": (BUCKETS, BUCKETS | {"boundaries": [1.0, 2.0, 3.0]}, 3, "belonged to no value"),
    "changed elsewhere": ({"words": "AC"}, {"words": "ABC"}, 0, None),
    "unknown row taken": ({"words": "AC", "unknown": 2}, {"words": "ACB", "unknown": 3}, 2, "unknown values"),
    "unknown row moved": ({"words": "AC", "unknown": 2}, {"words": "ACB", "unknown": 3}, 1, None),
    "missing row moved": ({"ids": "row", "missing": 0}, {"ids": "row", "missing": 3}, 0, "missing values"),
    "more hashed rows": ({"ids": "hash"}, {"ids": "hash", "rows": 5}, 1, "modulo 4 rows"),
    "more int rows": ({"ids": "int"}, {"ids": "int", "rows": 5}, 1, "modulo 4 rows"),
    "more plain rows": ({"ids": "row"}, {"ids": "row", "rows": 5}, 1, None),
    "another kind": ({"ids": "int"}, {"ids": "hash"}, 1, 'from ids = "int" to "hash"'),
    "boundaries": (BUCKETS, BUCKETS | {"boundaries": [1.5, 2.0]}, 1, "boundaries have changed"),
    "other boundaries": (BUCKETS, BUCKETS | {"boundaries": [1.5, 2.0]}, 2, None),
    "renamed": ({"words": "AC"}, {"words": "AC", "name": "other"}, 1, None),
    "renamed and changed": ({"words": "AC"}, {"words": "CA", "name": "other"}, 1, "not just appended"),
}


def row_of(live, row):
    return live.current().model.tbe.tables["t"].to_float()[row, 0]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_keeps_each_row_with_its_id(tmp_path, change, restart):
    before, after, row, refusal = CHANGES[change]
    save_words(tmp_path / "1", **before)
    with opened(tmp_path) as live:
        live.update({"t": ([row], [[99.0]])}, **LATER)
        save_words(tmp_path / "2", **after, producers={"p": 1})
        if not restart and refusal:
            with pytest.raises(cpu_tbe.Error, match=refusal) as refused:
                live.refresh()
            assert (refused.value.code, status_of(refused.value)) == ("replay_conflict", 409)
        elif not restart:
            assert live.refresh().replayed_updates == 1
    with opened(tmp_path, watch_seconds=60) as live:
        assert (live.status().snapshot, row_of(live, row)) == (1 if refusal else 2, 99)
        assert (refusal or "") in (live.status().refresh_error or "")


@pytest.mark.parametrize("row", [0, 2])
def test_a_feature_that_takes_over_anothers_rows(tmp_path, row):
    for number, (second, ids) in enumerate([("city", "int"), ("device", "hash")], 1):
        features = {
            "user": FeatureConfig(table="t", ids="int", rows=2),
            second: FeatureConfig(table="t", ids=ids, rows=2, first_row=2),
        }
        table = cpu_tbe.Table.from_float("t", [[0]] * 4, "fp32")
        model = cpu_tbe.Model([table], Definition(InputConfig(features=features)), 1)
        model.save(tmp_path / str(number), producers={"p": 1})
        with opened(tmp_path) as live:
            if number == 1:
                live.update({"t": ([row], [[99.0]])}, **LATER)
            elif row:
                with pytest.raises(cpu_tbe.Error, match="feature 'device'"):
                    live.refresh()
            else:
                assert (live.refresh().replayed_updates, row_of(live, row)) == (1, 99)


@pytest.mark.parametrize("words", ["ABC", "ACB"])
def test_the_rule_outlives_its_snapshot(tmp_path, words):
    save_words(tmp_path / "1", "AC")
    with opened(tmp_path) as live:
        live.update({"t": ([1], [[99.0]])}, **LATER)
    shutil.rmtree(tmp_path / "1")
    save_words(tmp_path / "2", words, producers={"p": 1})
    if words == "ABC":
        with pytest.raises(cpu_tbe.Error, match="Put that snapshot back"):
            opened(tmp_path, watch_seconds=60)
    else:
        with opened(tmp_path, watch_seconds=60) as live:
            assert values_of(live, "ABC") == [1, 2, 99]


@pytest.mark.parametrize(("served", "values"), [("ABC", None), ("ACB", [1, 99]), ("AC", [1, 99])])
def test_a_delta_for_any_base_names_its_rule(tmp_path, served, values):
    model = cpu_tbe.Model.load(save_words(tmp_path / "old", "ACD"))
    model.update({"t": (model.rows_for("word", ["C"]), [[99.0]])})
    model.save(tmp_path / "new")
    write_diff(tmp_path / "old", tmp_path / "new", tmp_path / "delta", any_base=True)
    with opened(save_words(tmp_path / "m", served)) as live:
        if values:
            live.update((tmp_path / "delta").read_bytes())
        else:
            with pytest.raises(cpu_tbe.Error, match="another rule") as refused:
                live.update((tmp_path / "delta").read_bytes())
            assert (refused.value.code, status_of(refused.value)) == ("id_rule_changed", 409)
        assert values_of(live, "AC") == (values or [1, 3])


def test_rows_that_a_client_looked_up_before_a_refresh(tmp_path):
    save_words(tmp_path / "m/1", "AC")
    with serving(tmp_path / "m") as server, cpu_tbe.Client(server.url, "m") as client:
        rows, rule = client.rows_for("word", ["C"]), client.status()["id_rules"]["t"]
        save_words(tmp_path / "m/2", "ACD")
        client.refresh()
        client.update({"t": (rows, [[50.0]])})
        save_words(tmp_path / "m/3", "ABC")
        client.refresh()
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(client.rows_for, "word", ["A"]).result()
        with pytest.raises(cpu_tbe.Error, match="another rule"):
            client.update({"t": (rows, [[99.0]])})
        rows = client.rows_for("word", ["C"])
        save_words(tmp_path / "m/4", "ACB")
        client.refresh()
        with pytest.raises(cpu_tbe.Error, match="another rule"):  # rows from both sides of a refresh
            client.update({"t": ([*rows, *client.rows_for("word", ["A"])], [[99.0], [1.0]])})
        client.refresh(3)
        body = {"tables": {"t": {"ids": [1], "rows": [[99.0]], "id_rule": rule}}}
        assert server.http.post("/v1/models/m:update", json=body).json()["code"] == "id_rule_changed"
        client.update({"t": (client.rows_for("word", ["C"]), [[99.0]])})
        assert client.lookup({"word": list("ABC")}).embeddings["word"][:, 0].tolist() == [1, 2, 99]
