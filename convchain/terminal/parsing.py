"""Where our command line departs from Typer's."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperGroup

from convchain.errors import ConvchainError


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flag_types(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would keep the last of an option's values, and drop the others in silence."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter[Any](given).items():
            can_conflict = count > 1 and not option.multiple and (option.secondary_opts or not option.is_flag)
            if can_conflict and not ctx.resilient_parsing:  # as in shell completion
                flags = " or ".join([*option.opts, *option.secondary_opts])
                raise ConvchainError(f"{flags} is given {count} times. Give it once, or run a command for each value.")
        return super().parse_args(ctx, args)


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flag_types(super().get_params(ctx))


def _without_flag_types(parameters: list[Any]) -> list[Any]:
    """Help would show `<bool>` beside a flag, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters
