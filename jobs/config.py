"""A run's YAML file, with KEY=VALUE overrides."""

import copy
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from gigamil.data.errors import InputError
from gigamil.data.grid import TilingConfig
from gigamil.data.outcomes import TaskConfig
from gigamil.data.rows import CohortConfig
from gigamil.data.settings import Location, Settings
from gigamil.data.splits import CVConfig
from gigamil.data.weak_labels import WeakConfig
from gigamil.distributed.config import ClusterConfig
from gigamil.jobs.sweep import Variant, expand
from gigamil.models.encoder_files import EncoderConfig
from gigamil.models.mil import DEFAULT_MODELS, ModelConfig, config_class
from gigamil.models.recipe import TrainConfig
from gigamil.models.sp_lnpl import SelectConfig


class TrackingConfig(Settings):
    uri: str | None = None
    """An MLflow tracking URI. By default SQLite in `output`."""
    wait_minutes: float = Field(10, ge=0)
    """How long a finished run waits for an MLflow server that is down."""


def _model_config(given: Any, info: ValidationInfo) -> Any:
    given = {"name": given} if isinstance(given, str) else given
    if not isinstance(given, dict):
        return given
    folder = (info.context or {}).get("base", Path())
    return config_class(str(given.get("name")), folder).model_validate(given, context=info.context)


class Config(Settings):
    name: str | None = Field(None, min_length=1, max_length=200)
    """Of the MLflow experiment. By default the output folder's name."""
    output: Location
    """The folder for this run's results."""
    store: Location | None = None
    """The folder for tiles, features and trained folds, which many runs can share. By default
    `output`."""
    cohort: CohortConfig
    """The table, and the slides or feature files."""
    task: TaskConfig
    """What to predict."""
    tiling: TilingConfig = TilingConfig()
    """How slides are cut."""
    encoder: EncoderConfig = EncoderConfig()
    """What embeds the tiles."""
    weak: WeakConfig | None = None
    """Labelled patches or outlines. Without them, tiles are scored from the slide labels."""
    select: SelectConfig = SelectConfig()
    """How the key tiles are picked."""
    models: (
        tuple[Annotated[SerializeAsAny[ModelConfig], BeforeValidator(_model_config)], ...] | None
    ) = None
    """A list of names, or of mappings with `name`. By default `tod_mil` and `dgr_mil`."""
    cv: CVConfig = CVConfig()
    """The folds and seeds."""
    train: TrainConfig = TrainConfig()
    """For all models."""
    tracking: TrackingConfig = TrackingConfig()
    """MLflow."""
    cluster: ClusterConfig = ClusterConfig()
    """The workers. The keys from `namespace` on are for `gigamil k8s`."""
    sweep: dict[str, Annotated[tuple[Any, ...], Field(min_length=1)]] = Field(default_factory=dict)
    """Keys, each with a list of values. Every combination is run."""
    _variants: list[Variant] = PrivateAttr(default_factory=list)

    @property
    def variants(self) -> list[Variant]:
        return self._variants or [Variant(self, {})]

    @property
    def chosen_models(self) -> tuple[ModelConfig, ...]:
        return self.models or tuple(config_class(name)(name=name) for name in DEFAULT_MODELS)

    @property
    def title(self) -> str:
        return self.name or self.output.name or "gigamil"

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.models == ():
            raise ValueError("models: name at least one, or leave the key out")
        for label, count in Counter(model.label.casefold() for model in self.models or ()).items():
            if count > 1:
                raise ValueError(f"models: {count} are called '{label}'; give each its own id")
        if self.cv.splits and self.cohort.split:
            raise ValueError("give one of cv.splits and cohort.split")
        if self.weak and self.cohort.features:
            if self.weak.method == "finetune":
                raise ValueError("weak.method: finetune needs slides; with feature files use probe")
            if self.weak.patches and "encoder" not in self.model_fields_set:
                raise ValueError("weak.patches: name the encoder that made the feature files")
        return self


class _TextLoader(yaml.BaseLoader):
    """Leaves typing to the schema: plain YAML reads the label `yes` as true and `010` as 8."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_config(
    source: str | PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()
) -> Config:
    """Relative paths start at the file, or for a mapping at the working directory."""
    if isinstance(source, Mapping):
        where, base, tree = "config", Path(), copy.deepcopy(dict(source))
    else:
        where, base = str(source), Path(source).parent
        try:
            tree = _parse(Path(source).read_bytes(), where)
        except OSError as error:
            raise InputError(f"{where}: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{where}: a config is a mapping with output, cohort and task")
    for override in overrides:
        _apply(tree, override)
    config = _validated(tree, where, base)

    def configure(settings: Mapping[str, Any]) -> Config:
        changed = copy.deepcopy(tree) | {"sweep": None}
        for key, value in settings.items():
            _set(changed, key, value)
        return _validated(changed, f"{where}: sweep", base)

    if config.sweep:
        config._variants = expand(config.sweep, configure)
    return config


def _validated(tree: Mapping[str, Any], where: str, base: Path) -> Config:
    given = {section: value for section, value in tree.items() if value is not None}
    try:
        return Config.model_validate(given, context={"base": base})
    except ValidationError as error:
        raise InputError(*(f"{where}: {_explain(each)}" for each in error.errors())) from None


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        # These look like spaces, and YAML often stumbles only a line later.
        before = (mark.buffer or "")[: (mark.pointer or 0) + 1] if mark else ""
        unseen = re.search(r"(?m)(^ *|:|-)[\t\xa0]", before)
        mend = "; use plain spaces in place of tabs and no-break spaces" if unseen else ""
        raise InputError(f"{where}{line}: {error.problem}{mend}") from None
    except yaml.YAMLError:
        raise InputError(f"{where}: not UTF-8 text; save it as UTF-8") from None


def _apply(tree: Any, override: str) -> None:
    key, equals, value = override.partition("=")
    if not key or not equals:
        raise InputError(
            f"'{key.partition('://')[0]}': write an override as KEY=VALUE, such as train.epochs=50"
        )
    parsed = _parse(value, f"the override of {key}")
    if key.startswith("sweep."):  # Its own keys hold dots.
        tree["sweep"] = (tree.get("sweep") or {}) | {key.removeprefix("sweep."): parsed}
    else:
        _set(tree, key, parsed)


def _set(tree: Any, key: str, value: Any) -> None:
    *parents, last = [int(part) if part.isdigit() else part for part in key.split(".")]
    try:
        for part in parents:
            inner = tree[part] if isinstance(tree, list) else tree.get(part)  # type: ignore[index]
            if isinstance(tree, list) and isinstance(inner, str):
                inner = {"name": inner}
            tree[part] = tree = {} if inner is None else inner
        tree[last] = value
    except (TypeError, IndexError, AttributeError):
        raise InputError(f"the config has no such place as {key}") from None


def _explain(error: Any) -> str:
    place = ".".join(
        str(part) for part in error["loc"] if part not in ("classification", "survival")
    )
    message = re.sub(r"^(Value error, |Input )", "", error["msg"]).replace("tuple", "list")
    if error["type"] == "missing":
        message = "is required"
    elif error["type"].startswith("union_tag"):
        message = "type should be classification or survival"
    elif (
        isinstance(error["input"], str)
        and error["type"] != "value_error"
        and "://" not in error["input"]
    ):
        message += f", not '{error['input']}'"
    return f"{place}: {message}" if place else message
