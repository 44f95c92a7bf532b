"""Reads a spec file and applies the command line's overrides. A spec file is trusted Python."""

import copy
import functools
import operator
import os
import re
import runpy
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import config_dict, config_flags

from harness.common.errors import InputError, choices
from harness.spec import grid, schema

_TEXT_KEYS = ("calibration", "evaluation", "other", "long")
_DATA_SET_PAGE = re.compile(
    rf"https://huggingface\.co/datasets/(?P<name>{schema.HUB_ID})(/(tree|blob|resolve)/(?P<rest>[^?]+))?/?(\?.*)?"
)
_HUB_MODEL = re.compile(
    rf"(?P<repository>{schema.HUB_ID})(?<!\.gguf)(/(?P<file>[^@:]+\.gguf)|:(?P<type>[\w.-]+))?(@(?P<revision>[\w./-]+))?",
    re.ASCII,
)


def load(path: Path, overrides: Sequence[str] = ()) -> schema.Spec:
    """Returns the checked spec of one run. `overrides` are flags such as `--config.budget.bits_per_weight=3.3`."""
    if isinstance(loaded := load_any(path, overrides), grid.StudyGrid):
        raise InputError(
            f"{path} is a study, and this takes the spec of one run. Remove its c.study, and name one c.target."
        )
    return loaded


def load_any(path: Path, overrides: Sequence[str] = ()) -> schema.Spec | grid.StudyGrid:
    """Returns a file's spec, or its study. Overrides hold for every run of a study, over what it sweeps or sets."""
    return _expanded(functools.partial(_execute, path), path.stem, path.parent, overrides)


def of_config(config: config_dict.ConfigDict) -> schema.Spec | grid.StudyGrid:
    """Returns the spec or the study of a config, which is left as it is. Its paths start from the working directory."""
    if _keys(schema.defaults()) - _keys(config):
        raise InputError("A config must start from harness.spec.defaults().")
    return _expanded(functools.partial(copy.deepcopy, config), "study", Path(), ())


def _expanded(
    fresh_config: Callable[[], config_dict.ConfigDict], name: str, folder: Path, overrides: Sequence[str]
) -> schema.Spec | grid.StudyGrid:
    def changed(settings: Mapping[str, Any]) -> config_dict.ConfigDict:
        config = fresh_config()  # A file is run again: a copy would lose the references between its keys.
        file_source = config.model.source
        _set(config, settings)
        if config.model.config:  # It describes the file's model, and not one that an override or a sweep names.
            owner = config.model.source if "model.config" in settings else file_source
            config.model.config = {**config.model.config, schema.CONFIG_OWNER: owner}
        _anchor_paths(config, folder)
        _override(config, overrides)
        return config

    def checked(settings: Mapping[str, Any]) -> schema.Spec:
        named = schema.targets(config := changed(settings))
        config.target = named[0] if len(named) == 1 else settings["target"]
        return schema.check(config)

    study = schema.check_study((plain := changed({})).study.to_dict())
    overridden = set(_overridden_keys(overrides))
    if len(targets := schema.targets(plain)) > 1:
        study = study.model_copy(update={"sweep": (study.sweep or {}) | {"target": targets}})
        overridden.discard("target")
    return checked({}) if study == schema.Study() else grid.expand(name, study, overridden, checked)


def overriding(overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the values that some overrides give, by key."""
    _override(config := schema.defaults(), overrides)
    return {key: functools.reduce(getattr, key.split("."), config) for key in _overridden_keys(overrides)}


def _execute(path: Path) -> config_dict.ConfigDict:
    if not path.is_file():
        raise InputError(f"There is no spec file at {path}. A spec is a Python file that defines get_config().")
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        hint = ' Write a path as text, and a list as a tuple: ("a",).' if "Could not override" in str(error) else ""
        raise InputError(f"{where}: {type(error).__name__}: {error}{hint}") from None
    if not isinstance(config, config_dict.ConfigDict) or _keys(schema.defaults()) - _keys(config):
        raise InputError(f"{path} must define get_config(), which changes harness.spec.defaults() and returns it.")
    return config


def _keys(config: config_dict.ConfigDict, prefix: str = "") -> set[str]:
    nested = (
        _keys(value, f"{prefix}{key}.") if isinstance(value, config_dict.ConfigDict) else {prefix + key}
        for key, value in config.items()
    )
    return functools.reduce(set.union, nested, set())


def _anchor_paths(config: config_dict.ConfigDict, folder: Path) -> None:
    """Makes a spec's relative paths start from its folder. Those in overrides start from the working directory."""
    for key in _TEXT_KEYS:
        config.data[key] = text_name(config.data[key], folder)
    config.evaluation.peers = tuple(
        peer if not isinstance(peer, str | Path) or hub_model(peer, folder) else str(folder / os.path.expanduser(peer))
        for peer in config.evaluation.peers or ()
    )
    config.search.start = _recipe_path(config.search.start, folder)
    config.evaluation.baselines = tuple(_recipe_path(name, folder) for name in config.evaluation.baselines or ())
    for section, key in ((config.search, "knowledge"), (config.llm, "replay")):
        if section[key]:
            section[key] = str(folder / os.path.expanduser(section[key]))
    for section, key in ((config.model, "source"), (config.llm, "model")):
        if section[key] and (section[key].startswith(".") or (folder / section[key]).is_dir()):
            section[key] = str(folder / section[key])


def _recipe_path(name: Any, folder: Path) -> Any:
    """Makes the path of a recipe's file start from `folder`. A text that lists several names is left as it is."""
    is_file = isinstance(name, str | Path) and schema.is_recipe_file(str(name)) and "," not in str(name)
    return str(folder / os.path.expanduser(name)) if is_file else name


def hub_model(name: str | Path, folder: Path = Path()) -> re.Match[str] | None:
    """Parses the hub address of a model to compare with. A name whose first part exists in `folder` is a path."""
    if isinstance(name, Path) or os.path.lexists(folder / name.partition("/")[0]):
        return None
    return _HUB_MODEL.fullmatch(name)


def text_name(name: str | None, folder: Path) -> str | None:
    """Resolves the name of a text. A path starts from `folder`, and a hub data set's id or page becomes its address."""
    if not name or name in (schema.SELF, *schema.PINNED_TEXTS) or name.startswith(schema.HUB_TEXT):
        return name
    if page := _DATA_SET_PAGE.fullmatch(name):
        return f"{schema.HUB_TEXT}{page['name']}{'@' + page['rest'] if page['rest'] else ''}"
    if "://" in name:
        raise InputError(f"harness does not fetch {name}. Download it, or name a data set on the hub.")
    path = folder / os.path.expanduser(name)
    is_id = re.fullmatch(schema.HUB_ID, name, re.ASCII) and not path.suffix[1:].isalpha() and not path.parent.is_dir()
    return schema.HUB_TEXT + name if is_id else str(path)


def _check_keys(keys: Iterable[str], known: set[str]) -> None:
    for key in keys:
        if key not in known:
            raise InputError(f"The spec has no key {key!r}. {choices(key, sorted(known))}")


def _set(config: config_dict.ConfigDict, settings: Mapping[str, Any]) -> None:
    _check_keys(settings, {key for key in _keys(config) if not key.startswith("study.")})
    for key, given in settings.items():
        value = given.tolist() if hasattr(given, "tolist") else given  # From NumPy.
        is_one_of_many = isinstance(value, str) and isinstance(operator.attrgetter(key)(config), tuple)
        try:
            config.update_from_flattened_dict({key: (value,) if is_one_of_many else value})
        except (TypeError, ValueError) as error:
            raise InputError(f"c.{key} cannot be {value!r}: {error}") from None


def _overridden_keys(overrides: Sequence[str]) -> list[str]:
    return [flag.removeprefix("--config.").partition("=")[0] for flag in overrides if flag.startswith("--config.")]


def _quote_tuple(config: config_dict.ConfigDict, flag: str) -> str:
    """Quotes a bare value for a tuple key. ml_collections reads it as Python, where names with spaces are an error."""
    name, _, value = flag.partition("=")
    is_tuple = any(isinstance(operator.attrgetter(key)(config), tuple) for key in _overridden_keys([flag]))
    return f"{name}={value!r}" if is_tuple and value and value[0] not in "([{'\"" else flag


def _override(config: config_dict.ConfigDict, overrides: Sequence[str]) -> None:
    _check_keys(_overridden_keys(overrides), _keys(config))
    values = flags.FlagValues()
    argv = ["harness", *(_quote_tuple(config, flag) for flag in overrides)]
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
        stray = values(argv)[1:]
    except (flags.Error, TypeError, ValueError) as error:
        raise InputError(f"Bad override: {error}") from None
    if stray:
        raise InputError(f"Unexpected argument {stray[0]!r}. Overrides look like --config.KEY=VALUE.")
    for key in _TEXT_KEYS:
        if f"data.{key}" in _overridden_keys(overrides):
            config.data[key] = text_name(config.data[key], Path())
