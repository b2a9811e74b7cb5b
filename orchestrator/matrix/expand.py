"""Turn layers into cells: the axes times `rows`, less `exclude`, plus `include`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

from orchestrator.matrix import axes, placeholders
from orchestrator.matrix.keys import NOT_AXES, SETTINGS
from orchestrator.matrix.kinds import Invalid, Place, Table
from orchestrator.matrix.layers import Layer, merged
from orchestrator.matrix.mistakes import find_idle_keys, find_misplaced, find_stray_outs
from orchestrator.matrix.model import Cell, Matrix, NamedRow, make_cell

MAX_CELLS = 10_000


class _Row(NamedTuple):
    """An entry of `rows` or `include`, or [axes] alone. Each combination of `choices` is a cell."""

    choices: dict[str, list[str]]
    is_multiplied: bool  # with [axes]; only then does `exclude` apply
    place: Place | None = None  # of the entry
    named: NamedRow | None = None
    layers: tuple[Layer, ...] = ()  # the entry's own `vars` and `env`


class _Stack(NamedTuple):
    """The layers that apply to a cell, their merged settings, and the keys with placeholders."""

    layers: tuple[Layer, ...]
    settings: Table
    templated: list[str]


def expand(name: str, files: list[Layer]) -> Matrix:
    """Make a matrix from its files. Its cells are only good if no problem is noted in them."""
    place, written = files[-1].place, merged(file.table for file in files)
    description, product = written.get("description", ""), written.get("axes", {})
    multiplied, included = _entries(files, "rows"), _entries(files, "include")
    rows = [_row(entry, product, is_multiplied=True) for entry in multiplied]
    if not multiplied and (product or not included):
        rows.append(_Row(product, is_multiplied=bool(product)))
    rows += [_row(entry, {}, is_multiplied=False) for entry in included]
    if (size := sum(math.prod(map(len, row.choices.values())) for row in rows)) > MAX_CELLS:
        place.at("axes").complain(f"{size:,} cells is past the limit of {MAX_CELLS:,}; drop values")
        return Matrix(name, description, ())

    known = _axis_names(product, multiplied, included)
    excludes = {
        str(entry.place): _condition(entry.table, entry.place, known)
        for entry in _entries(files, "exclude")
    }
    overrides = [
        (
            _condition(entry.table.get("when", {}), entry.place.at("when"), known),
            _settings_layer(entry, known),
        )
        for entry in _entries(files, "overrides")
    ]
    bases = [_settings_layer(file, known) for file in files]
    doubts = find_misplaced(files, bases, overrides, [*multiplied, *included])
    kept, drops_a_cell = _combinations(rows, excludes, known)
    if not kept and not place.problems:
        place.at("exclude").complain("drops every cell; loosen it")

    stacks: dict[tuple[int, ...], _Stack] = {}  # many cells have the same layers
    cells = []
    for row, values in kept:
        matching = [layer for when, layer in overrides if axes.matches(values, when)]
        layers = (*bases, *matching, *row.layers)
        identity = tuple(map(id, layers))
        if identity not in stacks:
            stacks[identity] = _stack(layers)
        if "python" not in values and "environment" not in stacks[identity].settings:
            _ask_for_python(row, place)
        elif cell := _cell(name, row, values, stacks[identity], place):
            cells.append(cell)
    used = {layer_id for identity in stacks for layer_id in identity}
    applies = {str(layer.place): id(layer) in used for _, layer in overrides}
    return Matrix(name, description, tuple(cells), drops_a_cell, applies, tuple(doubts))


def name_of(matrix: str, values: Mapping[str, str], named: NamedRow | None) -> str:
    """Join a matrix's name and axis values into the id of a cell, or the name of a CI job."""
    parts = [matrix, named.id] if named else [matrix]
    left_out = named.axes if named else ()
    parts += [axes.id_part(axis, value) for axis, value in values.items() if axis not in left_out]
    return "-".join(parts)


def _entries(files: list[Layer], key: str) -> list[Layer]:
    return [
        Layer(place.at(key).at(index), entry)
        for place, table in files
        for index, entry in enumerate(table.get(key, []))
    ]


def _row(entry: Layer, product: Table, *, is_multiplied: bool) -> _Row:
    place, table = entry
    fixed = {axis: [value] for axis, value in table.items() if axis not in NOT_AXES}
    named = NamedRow(table["id"], frozenset(fixed)) if "id" in table else None
    settings: Table = {key: table[key] for key in ("vars", "env") if key in table}
    layers = (Layer(place, settings),) if settings else ()
    return _Row(product | fixed, is_multiplied, place, named, layers)


def _axis_names(product: Table, multiplied: list[Layer], included: list[Layer]) -> list[str]:
    """Return the names of all axes, in the order in which they stand in a cell's id."""
    written = [key for entry in multiplied for key in entry.table if key not in product]
    written += [*product, *(key for entry in included for key in entry.table)]
    names = [key for key in dict.fromkeys(written) if key not in NOT_AXES]
    return sorted(names, key=lambda key: {"python": 0, "cuda": 1}.get(key, 2))


def _combinations(
    rows: list[_Row], excludes: Mapping[str, axes.Condition], known: list[str]
) -> tuple[list[tuple[_Row, dict[str, str]]], dict[str, bool]]:
    """Return each cell's row and axis values, and for each `exclude` whether it drops a cell."""
    kept, drops_a_cell = [], dict.fromkeys(excludes, False)
    for row in rows:
        order = [axis for axis in known if axis in row.choices]
        rules = excludes if row.is_multiplied else {}
        for combination in itertools.product(*(row.choices[axis] for axis in order)):
            values = dict(zip(order, combination, strict=True))
            dropping = [where for where, rule in rules.items() if axes.matches(values, rule)]
            drops_a_cell.update(dict.fromkeys(dropping, True))
            if not dropping:
                kept.append((row, values))
    return kept, drops_a_cell


def _condition(table: Table, place: Place, known: Collection[str]) -> axes.Condition:
    """Check a `when` or an `exclude`, and spell its axes and values as cells do."""
    if not table and place.key.startswith("exclude"):
        place.complain("is empty, which would drop every cell; name an axis")
    condition = {}
    for written, patterns in table.items():
        try:
            name = axes.axis_named(written, known)
        except Invalid as error:
            place.complain(str(error))
            name = written
        condition[name] = [axes.spelled(name, pattern) for pattern in patterns]
        for pattern in patterns if name in axes.BUILT_IN else ():
            try:
                if not any(character in pattern for character in "*?[{"):
                    axes.checked_value(name, pattern)
            except Invalid as error:
                place.at(written).complain(str(error))
    return condition


def _settings_layer(layer: Layer, known: Collection[str]) -> Layer:
    """Return only the layer's settings, and check the axes that they mention."""
    table = {key: value for key, value in layer.table.items() if key in SETTINGS}
    for index, rule in enumerate(table.get("xfail", [])):
        place, machine = layer.place.at("xfail").at(index), rule.get("machine", {})
        _condition(machine, place.at("machine"), machine)
        if "when" in rule:
            rule["when"] = _condition(rule["when"], place.at("when"), known)
    if batch := table.get("ci", {}).get("batch"):
        place = layer.place.at("ci.batch")
        table["ci"]["batch"] = list(_condition(dict.fromkeys(batch, ()), place, known))
    return Layer(layer.place, table)


def _stack(layers: tuple[Layer, ...]) -> _Stack:
    settings = merged(layer.table for layer in layers)
    templated = [
        key
        for key, value in settings.items()
        if key != "vars" and (placeholders.names_in(value) or (key == "ci" and "before" in value))
    ]
    find_idle_keys(layers, settings)
    return _Stack(layers, settings, templated)


def _ask_for_python(row: _Row, file: Place) -> None:
    place = row.place or file.at("axes")
    if any(str(place) in problem or ": environment: " in problem for problem in file.problems):
        return  # the Python may stand in a value that was refused
    if row.place:
        place.complain("add the key 'python'" + ", here or under [axes]" * row.is_multiplied)
    else:
        place.complain('add the python axis: [axes] with python = ["3.14t"]')


def _cell(
    matrix: str, row: _Row, values: dict[str, str], stack: _Stack, place: Place
) -> Cell | None:
    """Fill in a cell's placeholders and make it. With a problem, note it and return None."""
    settings = dict(stack.settings)
    # The matrix's own session has the bare name.
    name = name_of(matrix, values, row.named) if values or row.named else f"{matrix}-env"
    of_cell = placeholders.cell_values(name, values, settings.get("vars", {}))
    problems_before = len(place.problems)
    for key in stack.templated:
        source = next(layer.place for layer in reversed(stack.layers) if key in layer.table)
        meanings = {"commit": placeholders.COMMIT, **of_cell} if key == "ci" else of_cell
        fill = partial(placeholders.fill, values=meanings)
        try:
            filled = placeholders.map_strings(settings[key], fill)
            settings[key] = SETTINGS[key].read_or_complain(filled, source.at(key))
            find_stray_outs(key, filled, source)
        except Invalid:
            _blame_placeholders(key, stack.layers, meanings)
    if {"environment", "interpreter"} <= settings.keys():
        place.at("interpreter").complain("`environment` has its own Python; remove one of the keys")
    if len(place.problems) > problems_before:
        return None
    if "xfail" in settings:
        settings["xfail"] = [
            {key: value for key, value in rule.items() if key != "when"}
            for rule in settings["xfail"]
            if {"error", "reason"} <= rule.keys() and axes.matches(values, rule.get("when", {}))
        ]
    try:
        cell = make_cell(name, matrix, values, settings, stack.layers)
    except Invalid as error:
        place.at("groups").complain(str(error))
        return None
    return cell._replace(row=row.named) if row.named and row.is_multiplied else cell


def _blame_placeholders(key: str, layers: tuple[Layer, ...], values: dict[str, str]) -> None:
    """Report each bad placeholder at the file and key that wrote it, which merging has lost."""
    for place, table in layers:
        for dotted, text in placeholders.strings_in(table.get(key), key):
            try:
                placeholders.fill(text, values)
            except Invalid as error:
                place.at(dotted).complain(str(error))
