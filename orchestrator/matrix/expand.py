"""Turn layers into cells: the axes times `rows`, less `exclude`, plus `include`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from orchestrator.matrix import axes as axis
from orchestrator.matrix import placeholders
from orchestrator.matrix.keys import NOT_AXES, SETTINGS
from orchestrator.matrix.kinds import Invalid, Place, Table
from orchestrator.matrix.layers import Layer, merged
from orchestrator.matrix.mistakes import find_idle_keys, find_stray_outs, find_strays
from orchestrator.matrix.model import Cell, Matrix, NamedRow, make_cell

MAX_CELLS = 10_000


class Row(NamedTuple):
    """The axis values of a future cell, and what its entry of `rows` or `include` adds."""

    axes: dict[str, str]
    named: NamedRow | None = None
    layer: Layer | None = None  # the entry's own `vars` and `env`
    is_multiplied: bool = False
    place: Place | None = None  # of its entry


class _Stack(NamedTuple):
    """Merged settings, and which of their keys hold placeholders."""

    settings: Table
    templated: list[str]


def expand(name: str, files: list[Layer]) -> Matrix:
    """Make a matrix from its files. Its cells are only good if no problem is noted in them."""
    place = files[-1].place
    description = next(
        (file.table["description"] for file in reversed(files) if "description" in file.table), ""
    )
    product = {key: values for file in files for key, values in file.table.get("axes", {}).items()}
    multiplied, included = list(_entries(files, "rows")), list(_entries(files, "include"))
    if (size := _count_rows(product, multiplied) + len(included)) > MAX_CELLS:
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
    doubts = find_strays(files, bases, overrides, [*multiplied, *included])
    kept, drops_a_cell = [], dict.fromkeys(excludes, False)
    for row in _multiplied_rows(product, multiplied, known):
        dropping = [where for where, rule in excludes.items() if axis.matches(row.axes, rule)]
        drops_a_cell.update(dict.fromkeys(dropping, True))
        if not dropping:
            kept.append(row)
    kept += [_row_of(entry, known) for entry in included]
    if not (product or multiplied or included):
        kept.append(Row({}))
    if not kept and not place.problems:
        place.at("exclude").complain("drops every cell; loosen it")

    stacks: dict[tuple[int, ...], _Stack] = {}
    cells = []
    for row in kept:
        matching = [layer for when, layer in overrides if axis.matches(row.axes, when)]
        layers = (*bases, *matching, *([row.layer] if row.layer else []))
        identity = tuple(map(id, layers))
        if identity not in stacks:
            stacks[identity] = _stack(layers)
        if "python" not in row.axes and "environment" not in stacks[identity].settings:
            where = (str(row.place or place.at("axes")), ": environment: ")
            if not any(part in said for said in place.problems for part in where):
                _ask_for_python(row, place)
        elif cell := _cell(name, row, layers, stacks[identity], place):
            cells.append(cell)
    return Matrix(name, description, tuple(cells), drops_a_cell, tuple(doubts))


def _ask_for_python(row: Row, file: Place) -> None:
    if row.place:
        row.place.complain("add the key 'python'" + ", here or under [axes]" * row.is_multiplied)
    else:
        file.at("axes").complain('add the python axis: [axes] with python = ["3.14t"]')


def _entries(files: list[Layer], key: str) -> Iterator[Layer]:
    for file in files:
        for index, table in enumerate(file.table.get(key, [])):
            yield Layer(file.place.at(key).at(index), table)


def _condition(table: Table, place: Place, known: Collection[str]) -> axis.Condition:
    if not table and place.key.startswith("exclude"):
        place.complain("is empty, which would drop every cell; name an axis")
    condition = {}
    for written, patterns in table.items():
        try:
            name = axis.axis_named(written, known)
        except Invalid as error:
            place.complain(str(error))
            name = written
        condition[name] = [axis.spelled(name, pattern) for pattern in patterns]
        for pattern in patterns if name in axis.BUILT_IN else ():
            try:
                if not any(character in pattern for character in "*?[{"):
                    axis.checked_value(name, pattern)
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
    return _Stack(settings, templated)


def _cell(
    matrix: str, row: Row, layers: tuple[Layer, ...], stack: _Stack, place: Place
) -> Cell | None:
    settings = dict(stack.settings)
    # The matrix's own session has the bare name.
    name = name_of(matrix, row.axes, row.named) if row.axes or row.named else f"{matrix}-env"
    own = placeholders.cell_values(name, row.axes, settings.get("vars", {}))
    problems_before = len(place.problems)
    for key in stack.templated:
        source = next(layer.place for layer in reversed(layers) if key in layer.table)
        values = {"commit": placeholders.COMMIT, **own} if key == "ci" else own
        fill = partial(placeholders.fill, values=values)
        try:
            filled = placeholders.map_strings(settings[key], fill)
            settings[key] = SETTINGS[key].read_or_complain(filled, source.at(key))
            find_stray_outs(key, filled, source)
        except Invalid:
            _blame_placeholders(key, layers, values)
    if {"environment", "interpreter"} <= settings.keys():
        place.at("interpreter").complain("`environment` has its own Python; remove one of the keys")
    if len(place.problems) > problems_before:
        return None
    if "xfail" in settings:
        settings["xfail"] = [
            {key: value for key, value in rule.items() if key != "when"}
            for rule in settings["xfail"]
            if {"error", "reason"} <= rule.keys() and axis.matches(row.axes, rule.get("when", {}))
        ]
    try:
        cell = make_cell(name, matrix, row.axes, settings, layers)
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


def _count_rows(product: Table, entries: list[Layer]) -> int:
    """Count the rows that `_multiplied_rows` gives, without making them."""
    if not product:
        return len(entries)
    return sum(
        math.prod(len(values) for name, values in product.items() if name not in table)
        for table in [entry.table for entry in entries] or [{}]
    )


def _axis_names(product: Table, multiplied: list[Layer], included: list[Layer]) -> list[str]:
    """Return the names of all axes, in the order in which they stand in a cell's id."""
    written = [key for entry in multiplied for key in entry.table if key not in product]
    written += [*product, *(key for entry in included for key in entry.table)]
    names = [key for key in dict.fromkeys(written) if key not in NOT_AXES]
    return sorted(names, key=lambda key: {"python": 0, "cuda": 1}.get(key, 2))


def _multiplied_rows(product: Table, entries: list[Layer], names: list[str]) -> Iterator[Row]:
    """Yield each entry of `rows` with each combination of the axes that it does not set."""
    if product and not entries:
        yield from map(Row, _combinations(product, {}, names))
    for entry in entries:
        row = _row_of(entry, names)._replace(is_multiplied=True)
        yield from (row._replace(axes=axes) for axes in _combinations(product, row.axes, names))


def name_of(matrix: str, axes: Mapping[str, str], named: NamedRow | None) -> str:
    parts = [matrix, named.id] if named else [matrix]
    left_out = named.axes if named else ()
    parts += [axis.id_part(name, value) for name, value in axes.items() if name not in left_out]
    return "-".join(parts)


def _combinations(product: Table, fixed: Table, names: list[str]) -> Iterator[dict[str, str]]:
    choices = {**product, **{name: [value] for name, value in fixed.items()}}
    order = [name for name in names if name in choices]
    for values in itertools.product(*(choices[name] for name in order)):
        yield dict(zip(order, values, strict=True))


def _row_of(entry: Layer, names: list[str]) -> Row:
    place, table = entry
    own: Table = {key: table[key] for key in ("vars", "env") if key in table}
    axes = {name: table[name] for name in names if name in table}
    named = NamedRow(table["id"], tuple(axes)) if "id" in table else None
    return Row(axes, named, Layer(place, own) if own else None, place=place)
