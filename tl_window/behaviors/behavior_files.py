"""Behaviours by name, or from a TOML file."""

import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from tl_window.behaviors.arithmetic import framing, operator, sort_direction
from tl_window.behaviors.behavior import Behavior, Margin
from tl_window.behaviors.formats import json_format, matching, numbered_list
from tl_window.behaviors.languages import language
from tl_window.behaviors.prompt_files import as_text, read_bytes, read_prompts
from tl_window.core.prompts import FILE_SUFFIXES
from tl_window.core.wording import called_from, worded
from tl_window.storage.files import PathLike

BUILT_IN: dict[str, Callable[[], Behavior]] = {
    "operator": operator,
    "language": language,
    "framing": framing,
    "json": json_format,
    "sort_direction": sort_direction,
    "numbered_list": numbered_list,
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Column(_Strict):
    file: str
    column: str | None = None
    sheet: str | None = None


Source = str | _Column | list[object]  # a file's name, a part of a file, or the prompts themselves


class _Contrast(_Strict):
    with_it: Source
    without_it: Source


class _Margin(_Strict):
    target: str | list[str]
    default: str | list[str]
    first_token: bool = False
    normalize: bool = False


class _File(_Strict):
    prompts: Source
    column: str | None = None
    sheet: str | None = None
    contrast: _Contrast | None = None
    detector: str | None = None
    regex: str | None = None
    margin: _Margin | None = None
    horizon: int | None = None
    level: float | None = None
    expected_trigger: float | None = None
    system: str | None = None
    name: str | None = None


def named(name: str) -> Behavior:
    """A built-in behaviour by its name, such as `operator` or `language:fr`."""
    kind, _, code = name.replace("-", "_").partition(":")
    if kind not in BUILT_IN or (code and kind != "language"):
        raise ValueError(
            f"There is no built-in behaviour {name!r}. Choose from {', '.join(BUILT_IN)} (or language:CODE), "
            "or give a .toml file."
        )
    return language(code) if code else BUILT_IN[kind]()


def read_behavior(path: PathLike) -> Behavior:
    """A behaviour from a TOML file. The prompt files that it names are found beside it."""
    path = Path(path).expanduser()
    if path.suffix.lower() in FILE_SUFFIXES:
        remedy = worded("Read it with tw.read_prompts", "Give it as --prompts, beside a built-in --behavior")
        raise ValueError(f"{path} is a file of prompts, and a behaviour is a .toml file. {remedy}, or name it in one.")
    data = read_bytes(path)
    try:
        with called_from("file"):
            return _build(_File.model_validate(tomllib.loads(as_text(data))), path)
    except tomllib.TOMLDecodeError as error:
        advice = " Put a regex or a Windows path in single quotes." if "\\" in str(error) or "hex" in str(error) else ""
        raise ValueError(f"{path}: {error}.{advice}") from None
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg'].lower()}" for e in error.errors())
        raise ValueError(f"{path}: {faults}. The keys are {', '.join(_File.model_fields)}.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _build(spec: _File, path: Path) -> Behavior:
    def prompts(source: Source) -> Sequence[object]:
        if isinstance(source, list):
            names = [own for own in source if isinstance(own, str) and own.lower().endswith(FILE_SUFFIXES)]
            if names and len(names) == len(source) and (path.parent / names[0]).is_file():
                raise ValueError(f"{names} are files, but a list holds the prompts themselves. Join them in one file.")
            return source
        part = _Column(file=source) if isinstance(source, str) else source
        file = path.parent / Path(part.file).expanduser()
        shared_column = None if file.suffix.lower() == ".txt" else spec.column  # a plain list may stand beside tables
        return read_prompts(file, part.column or shared_column, sheet=part.sheet or spec.sheet)

    if spec.detector is not None and spec.regex is not None:
        raise ValueError("it has both a detector and a regex. Keep one.")
    fields = spec.model_dump(include={"horizon", "level", "expected_trigger", "system"}, exclude_none=True)
    fields |= {"prompts": prompts(spec.prompts), "name": spec.name or path.stem}
    fields["contrast"] = None  # a built-in's own contrast would not match the file's prompts
    if spec.contrast:
        fields["contrast"] = prompts(spec.contrast.with_it), prompts(spec.contrast.without_it)
    if spec.margin:
        fields["margin"] = Margin(**spec.margin.model_dump())
    if spec.detector is not None:
        return named(spec.detector).but(**fields)
    return Behavior(detect=None if spec.regex is None else matching(spec.regex), **fields)
