"""A user's own model, named as `MODULE:CLASS`. Its config carries its code to the workers."""

import traceback
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from pydantic import field_validator

from gigamil.data.settings import did_you_mean
from gigamil.models.mil.base import ModelConfig
from gigamil.models.mil.own_code import OwnCode, gather


def own_config(name: str, folder: Path) -> type[ModelConfig]:
    """Raises ValueError, which a config's validation reports with its place."""
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), attribute)):
        raise ValueError(f"'{name}': write MODULE:CLASS, such as my_model:MyConfig for my_model.py")
    try:
        code = gather(module, folder)
    except (SyntaxError, OSError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) else ""
        reason = error.msg if isinstance(error, SyntaxError) else error.strerror
        raise ValueError(f"{error.filename}{line}: {reason}") from None
    if code is None:
        raise ValueError(
            f"no module '{module}' in {folder.resolve()} or on Python's path; put "
            f"{module.replace('.', '/')}.py beside the config, or install its package"
        )
    return carrying(code, name)


def code_of(config: ModelConfig) -> OwnCode | None:
    return getattr(type(config), "own_code", None)


def _users_class(code: OwnCode, name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        members = vars(code.load(module))
    except (Exception, SystemExit) as error:
        paths = {each.path for each in code.sources}
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in paths]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else module
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from None
    configs = [
        key
        for key, value in members.items()
        if isinstance(value, type)
        and issubclass(value, ModelConfig)
        and value.build is not ModelConfig.build
    ]
    if attribute not in configs:
        raise ValueError(
            f"'{module}' has no ModelConfig with a build method called '{attribute}'"
            f"{did_you_mean(attribute, configs)}; it has {', '.join(configs) or 'none'}"
        )
    return members[attribute]


@cache
def carrying(code: OwnCode, path: str) -> type[ModelConfig]:
    """The config class `MODULE:CLASS` of this code, which is run."""
    users: Any = _users_class(code, path)

    class OwnConfig(users):
        own_code: ClassVar[OwnCode] = code
        name: str = path
        source_hash: str = code.digest
        """In every dump, and so in the key of a fold and in a saved model."""

        @field_validator("source_hash")
        @classmethod
        def _is_unchanged(cls, given: str) -> str:
            if given != code.digest:
                raise ValueError(f"the code of {path} has changed; restore it, or train again")
            return given

        def __reduce__(self) -> tuple[Any, ...]:
            return _blank, (code, path), self.__getstate__()

    return OwnConfig


def _blank(code: OwnCode, name: str) -> ModelConfig:
    return object.__new__(carrying(code, name))
