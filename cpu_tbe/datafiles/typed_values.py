"""Text that spells a float, a boolean, a list or a null, read as the value that Parquet would hold.

Where the text could as well be an id, as under a hash, the user must say which it is.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from cpu_tbe.datafiles.rows import BadFile, ReadOptions, Rows, normalized
from cpu_tbe.datafiles.spelling import SPACES, text_bytes
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import shown
from cpu_tbe.inputs.encoder import KnownTexts
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig

_NULL = r"NA|NaN|nan|NULL|null|<NA>|\\N"
_BOOLEANS = {"true": True, "false": False}
_FLOAT = r"-?(?:\d+[.,]0+|\d(?:[.,]\d+)?e\+\d\d|\d\.\d+E\+?\d\d?)"
_LONG_FLOAT = r"-?(?:\d{16}\.0|\d(?:\.\d+)?[eE]\+?\d\d?)"  # has an exponent, or may be past 2**53
_BRACKETS = r"\[[^\[\]]*\]|\([^()]*\)|\{[^{}:]*\}"
# Lists from Python, JSON, NumPy and R, and Python's bytes. Brackets alone, as in [deleted], prove nothing.
_SURELY_TYPED = (
    r"""[\[(]\s*(?:np\.\w+\()?b?['"].*['"],?\)?[\])]|\{'[^:]*'\}|\[-?\d[\d.]*(?:, -?\d[\d.]*)+\]"""
    r"|c\(.*\)|character\(0\)|b'.*'"
)
_ITEM = r"""(?:np\.\w+\()?('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?(?:e-\d+)?|None|null)\)?"""
_LIST = re.compile(rf"\[\s*+(?:{_ITEM}(?:,\s*+|\s++|(?=\])))*+\]")
_ASCII_SPACES = " \t\n\v\f\r"
_WIDE_SPACES = SPACES.strip(_ASCII_SPACES)
_PADDED = f"[{_WIDE_SPACES}].*|.*[{_WIDE_SPACES}]"
_HIVE_LIST = ".*\x02.*"
_Number = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | float | bool | None
_decode_tensor = msgspec.json.Decoder(list[_Number | list[_Number | list[_Number]]]).decode


def _matching(column: pa.Array, patterns: Mapping[str, str]) -> list[str]:
    """The distinct values that match any of {pattern: characters, one of which it needs}. Most columns have none."""
    content = text_bytes(column)
    possible = [pattern for pattern, needed in patterns.items() if any(mark.encode()[-1] in content for mark in needed)]
    return list(pc.unique(column.filter(_matches(column, "|".join(possible)))).to_pylist()) if possible else []


def _matches(column: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(column, rf"(?s)^\s*(?:{pattern})\s*$")


def _all_match(column: pa.Array, pattern: str) -> bool:
    return all(pc.all(_matches(part, f"{pattern}|{_NULL}|"), min_count=0).as_py() for part in (column[:16], column))


def _item(text: str) -> Any:
    if text.startswith("'"):
        return text[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    return None if text == "None" else json.loads(text + "0" * text.endswith("."))


def _is_rounded(text: str) -> bool:
    """Excel's 1.23457E+11 and C's 1.234568e+07 have lost digits. R's 1e+05 and Java's 1.0E10 have not."""
    found = re.fullmatch(r"-?\d[.,]?(\d*)(e|E(?=\+))\+?(\d+)", text)
    return bool(found and len(found[1]) < int(found[3]) and (len(found[1]) >= 5 or found[2] == "E"))


def spelled_value(text: str) -> Any:
    """The float or the list that the text spells in full, or else the text without stray spaces."""
    text = text.strip(SPACES)
    try:
        if _LIST.fullmatch(text):
            return list(map(_item, re.findall(_ITEM, text)))
        if re.fullmatch(f"{_FLOAT}|{_LONG_FLOAT}", text) and not _is_rounded(text):
            return float(text.replace(",", "."))
    except ValueError:
        pass
    return text


def _tensor(text: str) -> Any:
    """As `spelled_value`, but a list may also hold booleans, any floats, or lists, as Python and JSON write them."""
    try:
        return _decode_tensor(text.replace("True", "true").replace("False", "false").replace("None", "null"))
    except (msgspec.DecodeError, RecursionError):
        return spelled_value(text)


def _outside(known: KnownTexts, texts: list[str]) -> list[str]:
    rows = known.find(Keys.of_texts([text.strip(_ASCII_SPACES).encode() for text in texts]))
    return [text for text, row in zip(texts, rows.tolist(), strict=True) if row < 0]


def _numbers(column: pa.Array, features: Sequence[FeatureConfig]) -> dict[str, Any]:
    """{text: value} for a column that holds no text ids, where nothing is in doubt."""
    patterns = {r"\[.*\]": "[", "(?i:true|false)": "rRlL"}
    if any(feature.ids in ("row", "int", "integer", "vocab", "key") for feature in features):
        patterns |= {_LONG_FLOAT: ".eE", _PADDED: _WIDE_SPACES}
    texts = _matching(column, patterns)
    read = _tensor if any(not feature.is_bag for feature in features) else spelled_value
    return {text: _BOOLEANS.get(text.strip().lower(), read(text)) for text in texts}


def _ids(
    rows: Rows, name: str, features: Sequence[FeatureConfig], vocabularies: Sequence[KnownTexts], parse: bool
) -> dict[str, Any]:
    """{text: value} for a column that is hashed, or matched against vocabularies or keys of text."""
    column, is_hashed = rows.columns[name], any(feature.ids == "hash" for feature in features)
    patterns = {_NULL: "Nn", _FLOAT: ".,+", _BRACKETS: "[({", _SURELY_TYPED: "[('"}
    texts = _matching(column, patterns | {_PADDED: _WIDE_SPACES, _HIVE_LIST: "\x02"})
    for vocabulary in vocabularies if texts and not is_hashed else ():
        texts = _outside(vocabulary, texts)
    # Without a rule for unknown values, text that is left as it is makes a bad row.
    takes_any_text = is_hashed or any(feature.unknown != "error" for feature in features)
    may_be_floats = bool(texts) and (parse or not is_hashed or _all_match(column, rf"{_FLOAT}|-?\d+"))
    may_be_lists = bool(texts) and (parse or _all_match(column, f"{_BRACKETS}|{_SURELY_TYPED}"))
    values = {}

    def ambiguous(row: int, meaning: str, way_out: str) -> BadFile:
        return BadFile(
            f"{rows.file}, {rows.unit} {rows.lines[row]}, column {name!r}: {shown(column[row].as_py())} could be an id "
            f"or {meaning}; pass --verbatim {shown(name)} if it is an id, or else {way_out}"
        )

    for text in texts:
        bare, value = text.strip(_ASCII_SPACES), spelled_value(text)
        if re.fullmatch(_NULL, bare):
            if takes_any_text and any(feature.missing != feature.unknown for feature in features):
                for row in pc.indices_nonzero(pc.equal(column, text)).to_pylist():
                    # R writes the text NA in quotes, and partition folders have another name for null.
                    if bare != "NA" or re.search(r'(?<![\w"])NA(?![\w"])', rows.text_of(row)):
                        raise ambiguous(row, "no value", f"--missing '{bare}'")
            continue
        if re.fullmatch(_FLOAT, bare):
            meaning, applies = "a float", may_be_floats and not any(f.separator in set(bare) for f in features)
        elif bare != text.strip(SPACES):
            meaning, applies = "one with a stray space", True
        else:
            in_brackets = may_be_lists and (bare.startswith("[") or "," in bare)
            is_typed = bool(re.fullmatch(f"{_SURELY_TYPED}|{_HIVE_LIST}", bare, re.DOTALL))
            meaning, applies = "a list", in_brackets or is_typed
        if applies and value != bare and (parse or not takes_any_text or not (is_hashed or meaning == "a list")):
            values[text] = value
        elif applies and takes_any_text:
            way_out = f"--parse {shown(name)}" if value != bare else "write the file as Parquet or JSON Lines"
            raise ambiguous(pc.index(column, text).as_py(), meaning, way_out)
    return values


def read_typed_values(
    rows: Rows, names: Sequence[str], config: InputConfig, known_texts: Mapping[str, KnownTexts], options: ReadOptions
) -> None:
    """Changes the named columns of `rows`, which hold text from a file that declares no types."""
    readers: dict[str, dict[str, FeatureConfig]] = {name: {} for name in names}
    for name, feature in config.features.items():
        readers.get(feature.column or name, {})[name] = feature
    for name, by_name in readers.items():
        column, features = rows.columns[name], list(by_name.values())
        of_texts = [known_texts[feature] for feature in by_name if feature in known_texts]
        if not of_texts and all(feature.ids != "hash" for feature in features):
            values = _numbers(column, features)
        elif normalized(name) in map(normalized, options.verbatim):
            continue
        else:
            values = _ids(rows, name, features, of_texts, normalized(name) in map(normalized, options.parse))
        if values:
            rows.columns[name] = [values.get(text, text) for text in column.to_pylist()]
