"""Large JSON is decoded and encoded in pieces. The whole at once, by msgspec and by Python, is the yardstick."""

import json
import random
from typing import Any

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.protocols.json_codec import encode_json, is_utf8, json_floats, json_records
from cpu_tbe_server.protocols.json_pieces import MAX_KEYS, decode_in_pieces
from cpu_tbe_server.protocols.json_scan import PIECE_BYTES, measure_json
from cpu_tbe_server.protocols.v1.messages import PredictRequest
from cpu_tbe_server.protocols.v1.write_messages import UpdateRequest
from cpu_tbe_server.protocols.v2.messages import InferRequest

ODD = ['q"uo,te', "back\\", "[{:", "Zoë"]
ROW = {"a": 1, "b": ODD, "c": {"b64": "AA=="}, "d": []}
LONG = list(range(9000))
MESSAGES = [
    (PredictRequest, {"context": {"h": LONG}, "instances": [ROW] * 900 + [{"a": LONG, "b": 1}, ROW], "outputs": ["x"]}),
    (PredictRequest, {"inputs": {"a": LONG, "b": [1], 'c:"': [LONG, LONG], "d": "x" * 40_000}}),
    (UpdateRequest, {"tables": {"t": {"ids": LONG, "rows": [[0.5, 1]] * 9000}, "u": {"ids": [], "rows": []}}}),
    (InferRequest, {"inputs": [{"name": "t", "datatype": "INT64", "shape": [2], "data": [LONG] * 2, "more": LONG}]}),
]


def outcome(decode, text, kind):
    try:
        return decode(text, kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        return error


def both_ways(text, kind):
    whole = outcome(lambda text, kind: msgspec.json.decode(text, type=kind), text, kind)
    return whole, outcome(decode_in_pieces, memoryview(text), kind)


@pytest.mark.parametrize(("kind", "message"), MESSAGES, ids=["rows", "columns", "update", "tensors"])
def test_it_takes_and_refuses_the_same_as_decoding_the_whole(kind, message):
    rng, taken = random.Random(1), 0
    for layout in ({"separators": (",", ":")}, {"indent": 1}):
        text = json.dumps(message, **layout).encode()
        whole, pieces = both_ways(b" " + text + b"\n", kind)
        assert pieces == whole and isinstance(whole, kind)
        marks = [at for at, byte in enumerate(text) if byte in b"{}:"] + [0, len(text) - 1]
        marks += [at + shift for at in range(PIECE_BYTES, len(text) - 99, PIECE_BYTES) for shift in range(99)]
        for _ in range(150):
            at, changed = rng.choice(marks), bytearray(text)
            changed[at : at + rng.randrange(3)] = rng.choice([b"", b",", b"]", b"}", b'"', b":", b" ", b"1", b"\xff"])
            whole, pieces = both_ways(bytes(changed), kind)
            assert isinstance(pieces, Exception) if isinstance(whole, Exception) else pieces == whole, at
            taken += not isinstance(whole, Exception)
    assert 5 < taken < 295


@pytest.mark.parametrize(
    "text",
    [b"[%s]", b"{%s}", b"[1,%s]", b"[%s,1]", b'["%s",]', b'[,"%s"]', b'{"%s"}', b'{"a":%s}', b'["%s"}', b'["%s"]1'],
)
def test_odd_places_for_a_cut(text):
    whole, pieces = both_ways(text % (b" " * 2 * PIECE_BYTES), Any)
    assert isinstance(pieces, Exception) if isinstance(whole, Exception) else pieces == whole


def test_an_error_names_its_place_in_the_whole():
    text = json.dumps(MESSAGES[2][1]).encode()
    for old, new in [(b"8999]", b'"x"]'), (b"1]]}", b"null]]}"), (b"8998,", b"8998 ?"), (b'"ids"', b'"idz"')]:
        whole, pieces = both_ways(text.replace(old, new, 1), UpdateRequest)
        assert str(pieces) == str(whole) and isinstance(whole, Exception)


def test_the_limit_on_keys_is_exact():
    def decode(count):
        return decode_in_pieces(memoryview(json.dumps(dict.fromkeys(range(count), 0)).encode()), dict[str, int])

    assert len(decode(MAX_KEYS)) == 65_536
    with pytest.raises(TooLarge, match="more than 65,536 keys"):
        decode(MAX_KEYS + 1)


@given(
    st.recursive(
        st.integers() | st.sampled_from(ODD),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(ODD), inner),
    ),
    st.sampled_from([b"[]", b"[ \n]"]),
)
def test_values_are_counted_exactly(value, empty):
    def inside(value):
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return sum(1 + inside(member) for member in members)

    assert measure_json(np.frombuffer(json.dumps(value).encode().replace(b"[]", empty), np.uint8))[1] == inside(value)


def test_long_arrays_are_encoded_whole():
    wide, flat = np.random.default_rng(0).normal(size=(5000, 3)).astype(np.float32), np.arange(5000, dtype=np.float32)
    content = {
        "\0": json_floats(wide),
        "rows": json_records({"w": wide, "f": flat}),
        "none": json_records({"f": flat[:0]}),
    }
    rows = [{"w": row, "f": number} for number, row in enumerate(wide.tolist())]
    assert json.loads(encode_json(content)) == {"\0": wide.tolist(), "rows": rows, "none": []}


def test_a_character_may_span_two_pieces():
    text = ("x" + "é" * 200_000).encode()
    assert is_utf8(text) and not is_utf8(text[:-1]) and not is_utf8(text + b"\xff" + text)
