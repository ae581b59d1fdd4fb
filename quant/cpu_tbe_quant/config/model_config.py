"""model.toml: the input transforms, and what conversion needs to know about tables and the head."""

import math
import re
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from cpu_tbe.datafiles.text import is_unicode, read_text
from cpu_tbe.embedding.keys import KeyType
from cpu_tbe.embedding.stored_keys import Evict
from cpu_tbe.errors import ConfigError, shown, unknown
from cpu_tbe.formats import BY_NAME
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.heads.base import HiddenActivation
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, Settings
from cpu_tbe_quant.checkpoints.checkpoint import matches
from cpu_tbe_quant.config.vocabularies import FirstKeys, read_first_keys, read_vocabulary

Section = TypeVar("Section", bound=Settings)
METHODS = list(dict.fromkeys(method for format in BY_NAME.values() for method in format.encoders))
HIDDEN_ACTIVATIONS = typing.get_args(HiddenActivation)
WHICH_ACTIVATION = (
    f"name the function between the layers, one of {', '.join(HIDDEN_ACTIVATIONS)}. For another, or for several, "
    "convert the whole model, by cpu_tbe.torch.convert or from an ONNX export"
)
_MAX_BYTES = 64 << 20
_TOML_WORDS = {"str": "text in quotes", "int": "a whole number", "float": "a number", "array": "a list"}
_TOML_WORDS |= {"object": "a section", "bool": "true or false"}


class TableConfig(Settings, frozen=True, kw_only=True):
    tensor: str | None = None  # None: found by the table's name
    format: str | None = None
    method: str | None = None
    # For rows that are already quantized:
    packed: str | None = None
    dim: int | None = None
    layout: Literal["torchrec", "prepack"] | None = None
    # For a keyed table:
    keys: str | list[Any] | None = None  # as a vocabulary is given
    key_type: KeyType | None = None
    capacity: int | None = None
    evict: Evict | None = None
    raw_ids: bool | None = None  # that its managed collisions hold ids as callers send them, which no checkpoint says

    @property
    def is_keyed(self) -> bool:
        return any(setting is not None for setting in (self.keys, self.key_type, self.capacity, self.evict))


class TowerConfig(Settings, frozen=True, kw_only=True):
    inputs: list[str]
    layers: str | list[str] | None = None
    relu_last: bool | None = None


class HeadConfig(Settings, frozen=True, kw_only=True):
    kind: Literal["dlrm", "mlp", "two_tower", "onnx", "none"]
    activation: Literal["sigmoid", "none"] | None = None
    hidden_activation: str | None = None
    interaction: Literal["dot", "cat"] | None = None
    inputs: list[str] | None = None
    layers: str | list[str] | None = None
    query: TowerConfig | None = None
    item: TowerConfig | None = None
    normalize: bool | None = None
    scale: float | None = None
    file: str | None = None
    output: str | None = None
    input_norms: dict[str, str] | None = None  # a feature, or "dense" -> the BatchNorm that it goes through
    batch_norm_eps: float | dict[str, float] | None = None  # for all, or by layer


_LAYER_KEYS = ["hidden_activation", "input_norms", "batch_norm_eps"]
# For each kind of head, the keys that it needs and those that it may have.
_HEAD_KEYS = {
    "none": ([], []),
    "dlrm": ([], ["interaction", *_LAYER_KEYS]),
    "mlp": (["activation", "layers"], ["inputs", *_LAYER_KEYS]),
    "two_tower": (["activation", "query", "item"], ["normalize", "scale", *_LAYER_KEYS]),
    "onnx": (["activation", "file"], ["output"]),
}


@dataclass(frozen=True)
class ModelConfig:
    """The empty one stands for no file."""

    folder: Path = Path()  # what file names in it are relative to
    columns: list[str] | None = None
    dense: DenseConfig | None = None
    features: dict[str, FeatureConfig] | None = None
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    tables: dict[str, TableConfig] = field(default_factory=dict)  # by name or glob
    head: HeadConfig | None = None
    ignore: list[str] = field(default_factory=list)  # tensors that the results do not need
    inputs: dict[str, list[str]] = field(default_factory=dict)  # of a whole model, and the columns that each joins
    outputs: list[str] | None = None  # of a whole model, to keep
    feature_keys: dict[str, list[str]] = field(default_factory=dict)  # that each feature's section has
    pooling: str | None = None  # from --pooling, for the features that name none

    def given(self, feature: str) -> dict[str, Any]:
        """The settings that a feature's section spells out."""
        return {key: getattr((self.features or {})[feature], key) for key in self.feature_keys.get(feature, ())}

    def table(self, name: str) -> TableConfig:
        """Every section that matches, a later one over an earlier, and the one with its exact name over all."""
        merged: dict[str, Any] = {}
        for pattern in sorted(self.tables, key=lambda pattern: pattern == name):
            merged |= msgspec.to_builtins(self.tables[pattern]) if matches(name, pattern) else {}
        return TableConfig(**merged)


def read_config(path: Path | None) -> ModelConfig:
    if path is None:
        return ModelConfig()
    text = read_text(path, _MAX_BYTES)
    try:
        return _config(tomllib.loads(text), path.parent)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_syntax_hint(text, str(error))}") from None
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply") from None
    except ValueError as error:  # ours, and Python's limit on an integer's digits
        raise ConfigError(f"{path}: {error}") from None


def config_of(sections: Mapping[str, Any]) -> ModelConfig:
    """From what the file would hold. File names in it are relative to the working folder."""
    try:
        return _config(msgspec.json.decode(msgspec.json.encode(sections, enc_hook=_plain)), Path())
    except (TypeError, msgspec.MsgspecError) as error:
        raise ConfigError(f"the config holds something that a TOML file could not: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"a {type(value).__name__}")


def _syntax_hint(text: str, message: str) -> str:
    if not (place := re.search(r"at line (\d+)", message)):
        return ""
    line = text.split("\n")[int(place[1]) - 1].strip()
    fixes = {
        "[\u2018\u2019\u201c\u201d]": "use straight quotes",
        "\u00a0": "replace its no-break space with a plain one",
        r"=\s*(True|False)\b": "write true and false in lower case",
        r"=\s*(?!true|false)[A-Za-z]": "put text in quotes",
        r"\\": "use / in a path",
        r"^[\w.]+\s*:": "write key = value",
    }
    fix = next((f"; {fix}" for pattern, fix in fixes.items() if re.search(pattern, line)), "")
    return f": {shown(line, 120)}{fix}"


def _config(raw: dict[str, Any], folder: Path) -> ModelConfig:
    _check_keys(raw, "", ["columns", "ignore", "outputs", "inputs", "dense", "features", "tables", "head"])
    tables, inputs = (_value(raw.get(key, {}), dict, key) for key in ("tables", "inputs"))
    of_tables = ModelConfig(
        folder, tables={name: _table(section, f"tables.{name}") for name, section in tables.items()}
    )
    features, vocabularies, first_keys = {}, {}, dict[str, FirstKeys]()
    for name, section in _value(raw.get("features", {}), dict, "features").items():
        key = f"features.{_value(name, str, 'features')}"
        if name in ("columns", "ignore", "outputs") and isinstance(section, list):
            raise ConfigError(f"{name} is under [features]; move it above the first section")
        if not isinstance(section, dict):
            raise ConfigError(f'{key} must be a section, such as {{ table = "{name}" }}, not {shown(section)}')
        _check_keys(section, key, [*FeatureConfig.__struct_fields__, "vocabulary"])
        if "vocabulary" in section:
            names = section.get("column"), section.get("table")
            vocabularies[name] = read_vocabulary(section.pop("vocabulary"), folder, f"{key}.vocabulary", names)
            section.setdefault("ids", "vocab")
        if isinstance(table := section.get("table"), str) and of_tables.table(table).keys is not None:
            section.setdefault("ids", "key")
        if section.get("ids") == "key" and isinstance(table, str) and of_tables.table(table).raw_ids is not None:
            del section["ids"]  # its keys are in the checkpoint
        if section.get("ids") == "key":
            vocabularies[name] = _first_keys(key, table, vocabularies.get(name), of_tables, first_keys)
            section["ids"] = "vocab"
        features[name] = _section(FeatureConfig, section, key)
    return ModelConfig(
        folder,
        _value(raw["columns"], list[str], "columns") if "columns" in raw else None,
        _section(DenseConfig, raw["dense"], "dense") if "dense" in raw else None,
        features if "features" in raw else None,
        vocabularies,
        of_tables.tables,
        _head(raw["head"]) if "head" in raw else None,
        _value(raw.get("ignore", []), list[str], "ignore"),
        {name: _value(columns, list[str], f"inputs.{name}") for name, columns in inputs.items()},
        _value(raw["outputs"], list[str], "outputs") if "outputs" in raw else None,
        {name: list(section) for name, section in raw.get("features", {}).items()},
    )


def _first_keys(
    key: str, table: object, vocabulary: Vocabulary | None, config: ModelConfig, known: dict[str, FirstKeys]
) -> FirstKeys:
    """For a feature with ids = "key": its own vocabulary, or else its table's keys, which are read once."""
    listing = [name for name, section in config.tables.items() if section.keys is not None]
    table = listing[0] if table is None and vocabulary is None and len(listing) == 1 else table
    section = config.table(table) if isinstance(table, str) else TableConfig()
    if (vocabulary is None) == (section.keys is None):
        raise ConfigError(f'{key}: ids = "key" needs a `table` that has `keys`, or else a `vocabulary`, but not both')
    if vocabulary is not None:
        return FirstKeys(vocabulary.tensors)
    if str(table) not in known:
        known[str(table)] = read_first_keys(section.keys, section.key_type, config.folder, f"tables.{table}.keys")
    return known[str(table)]


def _table(raw: Any, key: str) -> TableConfig:
    if isinstance(raw, dict) and (nested := [name for name, value in raw.items() if isinstance(value, dict)]):
        if nested[0] == "keys":
            raise ConfigError(f"{key}.keys lists each row's key in order, or names a file that does; it is no mapping")
        raise ConfigError(f'{key}: a name with dots needs quotes, as in [tables."{key[7:]}.{nested[0]}"]')
    table = _section(TableConfig, raw, key)
    for setting, known in (("format", list(BY_NAME)), ("packed", list(BY_NAME)), ("method", METHODS)):
        if (value := getattr(table, setting)) not in (None, *known):
            raise ConfigError(f"{key}.{setting}: {unknown('value', value, known)}")
    return table


def _head(raw: Any) -> HeadConfig:
    head = _section(HeadConfig, raw, "head")
    needed, allowed = _HEAD_KEYS[head.kind]
    for key in raw:
        if key not in ("kind", *needed, *allowed):
            raise ConfigError(f'head.{key} does not apply to kind = "{head.kind}"; remove it')
    for key in needed:
        if key not in raw:
            hint = ': "sigmoid" turns a logit into a probability, "none" leaves it' if key == "activation" else ""
            raise ConfigError(f'head.{key} is missing, and kind = "{head.kind}" needs it{hint}')
    if (hidden := head.hidden_activation) is not None:
        if hidden.lower() not in HIDDEN_ACTIVATIONS:
            raise ConfigError(f"head.hidden_activation is {shown(hidden)}; {WHICH_ACTIVATION}")
        head = msgspec.structs.replace(head, hidden_activation=hidden.lower())
    eps = head.batch_norm_eps
    for value in eps.values() if isinstance(eps, dict) else [eps or 0]:
        if not 0 <= value < math.inf:
            raise ConfigError(f"head.batch_norm_eps must be finite, and 0 or more, not {value}")
    return head


def _check_keys(raw: Mapping[str, Any], section: str, known: list[str]) -> None:
    for name in raw:
        if name == "ignore" and name not in known:
            raise ConfigError(f"ignore is under [{section}]; move it above the first section")
        if name not in known:
            problem = unknown("key", name, known)
            raise ConfigError(f"{section}: {problem}" if section else str(problem))


def _section(kind: type[Section], raw: Any, key: str) -> Section:
    """Field by field, as msgspec's errors leave out the names of a mapping's keys."""
    fields = {spec.name: spec for spec in msgspec.structs.fields(kind)}
    _check_keys(_value(raw, dict, key), key, list(fields))
    if absent := [name for name, spec in fields.items() if spec.required and name not in raw]:
        raise ConfigError(f"{key}.{absent[0]} is missing; add it")
    return kind(**{name: _value(value, fields[name].type, f"{key}.{name}") for name, value in raw.items()})


def _value(value: Any, kind: Any, key: str) -> Any:
    options = [kind, *typing.get_args(kind)]
    if TowerConfig in options:
        return _section(TowerConfig, value, key)
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and not is_unicode(text):
            raise ConfigError(f"{key}: {shown(text)} is not UTF-8; save the file as UTF-8")
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        choices = [word for each in options if typing.get_origin(each) is Literal for word in typing.get_args(each)]
        if choices:
            raise ConfigError(f"{key}: {unknown('value', value, choices)}") from None
        types = re.findall(r"\w+", str(error).split("`")[1]) if "Expected `" in str(error) else []
        wanted = " or ".join(_TOML_WORDS[name] for name in types if name in _TOML_WORDS)
        if item := re.search(r"`\$\[(\d+)\]`", str(error)):
            key, value = f"{key}[{item[1]}]", value[int(item[1])]
        raise ConfigError(f"{key} must be {wanted}, not {shown(value)}" if wanted else f"{key}: {error}") from None
