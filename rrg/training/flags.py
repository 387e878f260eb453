"""Settings as command-line flags, and which of them a starting checkpoint passes on."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import field, fields
from pathlib import Path
from typing import Any, NamedTuple

import click

from rrg.cli import option_name, section
from rrg.core.errors import UserError

Values = dict[str, Any]

whole_number = click.IntRange
COUNT, AMOUNT, SHARE = click.IntRange(min=1), click.FloatRange(0, 1e6), click.FloatRange(0, 1, max_open=True)

MODEL, DATA, STAGE, SCHEDULE = "The model", "The data", "The stage", "The stage's schedule"  # who owns a setting
# Of the model's, what no later stage can change; of the model's and the data's, what RL cannot.
FIXED = (
    "backbone",
    "weights",
    "image_size",
    "backbone_depth",
    "patch_grid",
    "width",
    "layers",
    "heads",
    "feed_forward",
)
FIXED_FOR_RL = ("text", "min_count", "max_length", "views", "indication")
PATHS = ("data", "id_column", "image_column", "report_column", "image_root", "labels")


class Preset(NamedTuple):
    both: Values
    mle: Values
    rl: Values

    def of(self, stage: str) -> Values:
        return self.both | getattr(self, stage)


def flag(default: Any, kind: Any, text: str, owner: str = "") -> Any:
    """A dataclass field that `options` makes a flag of. An `owner` holds for the fields that follow too."""
    kind = click.Choice(kind) if isinstance(kind, list) else kind
    return field(default=default, metadata={"type": kind, "help": text, "owner": owner})


def options(settings: Any, presets: Mapping[str, Preset]) -> Callable[[Any], Any]:
    """Give a click command one flag for each field of `settings`. A flag that is left out arrives as None."""

    def decorate(command: Any) -> Any:
        for setting in reversed(fields(settings)):
            name, (kind, text, owner) = option_name(setting.name), setting.metadata.values()
            names = f"{name}/--no-{name[2:]}" if kind is bool else name
            if setting.name in ("stage", "dataset"):
                click.option(names, type=kind, help=text, required=True)(command)
            else:
                shown = _defaults(setting.name, setting.default, presets)
                click.option(names, type=kind, help=text + shown, default=None)(command)
            if owner:
                section(owner)(command)
        return command

    return decorate


def _defaults(name: str, default: Any, presets: Mapping[str, Preset]) -> str:
    others = []
    for dataset, preset in presets.items():
        mle, rl = (preset.of(stage).get(name, default) for stage in ("mle", "rl"))
        others += [f"; {dataset} {mle}"] * (mle != default) + [f"; {dataset} rl {rl}"] * (rl != mle)
    return f"  [default: {default}{''.join(others)}]" if default != "" else ""


def inherited(settings: Any, earlier: Values, usual: Values, typed: Values, by_recipe: Collection[str]) -> Values:
    """What a starting checkpoint passes on. `earlier` are its settings, and `usual` those of its preset.

    The model's always pass. On the same --dataset so do the data's, and those of the stage that were not its preset's.
    """
    fixed = FIXED + FIXED_FOR_RL * (typed["stage"] == "rl")
    for name in fixed:
        if typed.get(name, earlier[name]) != earlier[name]:
            raise UserError(
                f"the starting checkpoint has {option_name(name)} {earlier[name]}, not {typed[name]}; "
                "leave the flag out, or train another MLE stage"
            )
    is_same_set = earlier["dataset"] == typed["dataset"]
    is_same_data = is_same_set and Path((earlier | typed)["data"]).resolve() == Path(earlier["data"]).resolve()
    is_same_recipe = typed.get("recipe", earlier["recipe"]) == earlier["recipe"]
    passed_on, owner = {}, ""
    for setting in fields(settings):
        name, owner = setting.name, setting.metadata["owner"] or owner
        value = earlier.get(name, usual[name])
        passes = {MODEL: True, DATA: is_same_data if name in PATHS else is_same_set}
        passes[STAGE] = is_same_set and value != usual[name]
        if name in fixed or (passes.get(owner) and (is_same_recipe or name not in by_recipe)):
            passed_on[name] = value
    return passed_on
