"""What the tests of every release share."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import onnx
from checkout import ROOT

from mpo import MPO
from rrg.training.run_folder import find_checkpoint

CHANGES = re.findall(r"--[\w-]+", (ROOT / "CHANGELOG.md").read_text().replace("--no-", "--"))
PREFERENCES = [(1, 0), (0.5, 0.5), (0, 1)]


def key_paths(value):
    """The keys of a JSON value, each with those above it."""
    if isinstance(value, dict):
        return {key + rest for key, item in value.items() for rest in {""} | {f"/{one}" for one in key_paths(item)}}
    return set().union(*map(key_paths, value)) if isinstance(value, list) else set()


def signature(graph):
    """The name, type and shape of each input and output, in order. A free axis is 0."""
    model = onnx.load(graph)

    def described(value):
        tensor = value.type.tensor_type
        return value.name, tensor.elem_type, [axis.dim_value for axis in tensor.shape.dim]

    return [*map(described, model.graph.input)], [*map(described, model.graph.output)]


def assert_same_export(old, new):
    for file in old.iterdir():
        assert (new / file.name).exists()
    for graph in old.glob("*.onnx"):
        (inputs, outputs), before = signature(new / graph.name), signature(graph)
        assert (inputs, outputs[: len(before[1])]) == before  # it may give more
    for file in old.glob("*.json"):
        assert key_paths(json.loads(file.read_text())) <= key_paths(json.loads((new / file.name).read_text()))


def assert_same_weights(old, new, part):
    before, after = (MPO.load(find_checkpoint(Path(run))).state_dict() for run in (old, new))
    names = [name for name in before if name.startswith(part)]
    assert names and all(before[name].equal(after[name]) for name in names)


def assert_flags(script, released):
    command = pkgutil.resolve_name("rrg.bridge:main" if "bridge" in script else f"{script}:main")
    options = {flag: option for option in command.params for flag in option.opts + option.secondary_opts}
    for flag, choices in released.items():
        if flag not in options:
            assert flag.replace("--no-", "--") in CHANGES
            continue
        for choice in choices:
            assert options[flag].type.convert(choice, options[flag], None) == choice


def assert_accepts(name, parameters):
    if name == "mpo:Config":  # the manual shows none of its fields, and its first ones are the sizes
        parameters = parameters[:15]
    released = [parameter.split() for parameter in parameters]
    current = inspect.signature(pkgutil.resolve_name(name))
    positional = [name for name, kind, *_ in released if kind == "POSITIONAL_OR_KEYWORD"]
    assert list(current.parameters)[: len(positional)] == positional
    current.bind(*positional, **{name: None for name, kind, *_ in released if kind == "KEYWORD_ONLY"})
    current.bind(**{name: None for name, _, *optional in released if not optional})
