"""What every config section has in common."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)
from upath import UPath

from gigamil.data.paths import AnyPath, parse_url


def did_you_mean(name: str, known: Iterable[str]) -> str:
    by_folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" (did you mean '{by_folded[nearest[0]]}'?)" if nearest else ""


def locate(value: Any, base: Path = Path()) -> AnyPath:
    if isinstance(value, UPath):
        return value
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError("should be a path")
    if "://" in str(value):
        return parse_url(str(value))
    path = base / Path(value).expanduser()
    # A link to a file keeps its own name, whose suffix tells the format.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _locate(value: Any, info: ValidationInfo) -> AnyPath:
    return locate(value, (info.context or {}).get("base", Path()))


Location = Annotated[AnyPath, PlainValidator(_locate), PlainSerializer(str)]
Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda one: one if isinstance(one, list | tuple) else [one])
]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            unknown = [
                f"unknown key '{key}'{did_you_mean(str(key), cls.model_fields)}"
                for key in given
                if key not in cls.model_fields
            ]
            if unknown:
                raise ValueError("; ".join(unknown))
        return given
