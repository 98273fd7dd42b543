"""The arguments and options that commands share."""

import inspect
from collections.abc import Callable
from itertools import starmap
from pathlib import Path
from typing import Annotated, Any

import typer

from convchain.artifact.formats import FORMATS, format_options
from convchain.artifact.precisions import PRECISIONS, precision_options
from convchain.options import OPTIONS, Option, Values, flag
from convchain.terminal import display
from convchain.terminal.device import use_only


def argument(description: str) -> Any:
    return typer.Argument(help=description, show_default=False)


def option(description: str, *flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, help=description, show_default=False, **settings)


Weights = Annotated[Path | None, argument(OPTIONS["weights"].help)]
Threads = Annotated[int | None, option("By default one for each core.")]
AsJson = Annotated[bool, option("Print JSON instead.", "--json")]
Quiet = Annotated[bool, option("Print only errors, notes and data.", "--quiet", "-q", callback=display.be_quiet)]

# The keywords of `Model.save`.
SAVING = {
    "to": Option("Output", "By default from -o, else onnx.", Values(metavar="|".join(FORMATS))),
    "output": Option("Output", "By default the model's name, here.", Values(Path), flags=("-o", "--output")),
    **format_options(),
    "precision": Option("Output", "By default fp32.", Values(metavar="|".join(PRECISIONS))),
    **precision_options(),
    "verify": Option("Output", "Run the result against the reference. On by default.", Values(bool)),
}
_SHARED = {**SAVING, **OPTIONS, "device": Option("Options", "The number of the GPU to use. By default 0.", Values(int))}


def taking(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these shared options and --quiet. Its `**options` get those given, in the API's form."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = {key: x for key, x in inspect.signature(command).parameters.items() if x.kind != x.VAR_KEYWORD}
        shared = {name: described for name, described in _SHARED.items() if name in names and name not in own}

        def wrapper(**values: Any) -> None:
            del values["quiet"]  # its callback has acted on it
            if (device := values.pop("device", None)) is not None:
                use_only(device, values)
            for name, described in shared.items():
                if described.values.merge and values[name]:
                    values[name] = described.values.merge(values[name])
            command(**{name: value for name, value in values.items() if name in own or value is not None})

        added = [*starmap(_parameter, shared.items()), _keyword("quiet", Quiet, False)]
        wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
        wrapper.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
        return wrapper

    return decorate


def _parameter(name: str, described: Option) -> inspect.Parameter:
    """It is None unless it is given, since the API has the defaults. A switch that is off gets no --no- form."""
    flags = (flag(name),) if described.default is False else described.flags
    settings = option(described.help, *flags, rich_help_panel=described.group, metavar=described.values.metavar)
    return _keyword(name, Annotated[described.values.kind | None, settings], None)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
