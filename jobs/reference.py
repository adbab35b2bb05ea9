"""`python -m gigamil.jobs.reference`: docs/config.md, from the schema and its keys' docstrings."""

import ast
import inspect
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from gigamil.data.outcomes import ClassificationConfig, SurvivalConfig
from gigamil.data.settings import Settings
from gigamil.jobs.config import Config
from gigamil.models.mil import MODEL_CONFIGS, ModelConfig

INTRO = """\
# Config

One YAML file. Relative paths start at the file, and any path may be `s3://BUCKET/KEY`. An unknown
key is an error that suggests the nearest name. [inputs.md](inputs.md) says what the files may hold;
[methods.md](methods.md), [models.md](models.md) and [training.md](training.md) say what the
settings do. `make docs` writes this page from the schema.
"""
LIMITS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def config_reference() -> str:
    return "\n".join([INTRO, *_section("Top level", Config, Config.model_fields)])


def _section(title: str, schema: type[Settings], keys: Iterable[str]) -> Iterator[str]:
    meanings, fields = _docstrings(schema), {key: schema.model_fields[key] for key in keys}
    yield f"## {title}\n\n| Key | Default | Values | Meaning |\n|---|---|---|---|"
    for key, field in fields.items():
        default = field.get_default(call_default_factory=True)
        shown = "required" if field.is_required() else _shown(default)
        yield f"| `{key}` | {shown} | {_values(field)} | {meanings[key]} |"
    yield ""
    for key, field in fields.items():
        path, inner = key if schema is Config else f"{title}.{key}", _schemas(field.annotation)
        if ModelConfig in inner:
            yield from _models()
        elif key == "task":
            for kind in (ClassificationConfig, SurvivalConfig):
                yield from _section(
                    f"task: {_values(kind.model_fields['type'])}", kind, kind.model_fields
                )
        elif inner and schema is not ModelConfig:
            yield from _section(path, inner[0], inner[0].model_fields)


def _models() -> Iterator[str]:
    yield from _section("models", ModelConfig, ModelConfig.model_fields)
    for schema in dict.fromkeys(MODEL_CONFIGS.values()):
        names = ", ".join(f"`{name}`" for name, its in MODEL_CONFIGS.items() if its is schema)
        own = [key for key in schema.model_fields if key not in ModelConfig.model_fields]
        yield from _section(f"models: {names}", schema, own)


def _leaves(annotation: Any) -> Iterator[Any]:
    if get_args(annotation) and get_origin(annotation) is not Literal:
        for part in get_args(annotation):
            yield from _leaves(part)
    else:
        yield annotation


def _schemas(annotation: Any) -> Sequence[type[Settings]]:
    return [t for t in _leaves(annotation) if isinstance(t, type) and issubclass(t, Settings)]


def _values(field: FieldInfo) -> str:
    leaves = [*_leaves(field.annotation)]
    nested = [rule for leaf in leaves if isinstance(leaf, FieldInfo) for rule in leaf.metadata]
    words = [
        f"`{word}`" for leaf in leaves if get_origin(leaf) is Literal for word in get_args(leaf)
    ]
    limits = [
        f"{sign} {getattr(rule, name):,}"
        for rule in (*field.metadata, *nested)
        for name, sign in LIMITS.items()
        if hasattr(rule, name)
    ]
    return ", ".join(words + limits)


def _shown(default: Any) -> str:
    if default in (None, (), {}) or isinstance(default, Settings):
        return ""
    if isinstance(default, tuple):
        return f"`[{', '.join(map(str, default))}]`"
    if isinstance(default, float):
        return f"`{default:g}`"
    return f"`{str(default).lower() if isinstance(default, bool) else default}`"


def _docstrings(schema: type[Settings]) -> dict[str, str]:
    found = {}
    for each in reversed(schema.__mro__):
        if issubclass(each, Settings):
            definition: Any = ast.parse(inspect.getsource(each)).body[0]
            for key, text in pairwise(definition.body):
                if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr):
                    meaning = " ".join(ast.literal_eval(text.value).split())
                    found[ast.unparse(key.target)] = meaning.removesuffix(".")
    return found


if __name__ == "__main__":
    print(config_reference(), end="")
