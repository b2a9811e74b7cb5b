// The cells-by-groups grid, and what each cell did before its tests and ran on.

/** A group is green only if something in it passed and nothing was left out. */
function groupTones(cell) {
  const worst = new Map();
  for (const { group, outcome } of cell.tests) {
    if (!worst.has(group) || RANKS.get(outcome) < RANKS.get(worst.get(group))) {
      worst.set(group, outcome);
    }
  }
  return (group) => (cell.groups.get(group) === "no GPU" ? "warn" : tone(worst.get(group)));
}

function gridSection() {
  const groups = [...new Set(cells.flatMap((cell) => [...cell.groups.keys()]))];

  function choice(classes, only, ...label) {
    const element = button(classes, () => toggleFilter(only), label);
    onRedraw(() => (element.ariaPressed = String(isInForce(only))));
    return element;
  }

  function row(cell) {
    const toneOf = groupTones(cell);
    const tile = (group) => {
      const tally = cell.groups.get(group);
      // A narrow window has no columns, so there each tile names its group.
      const label = [h("span.group", group), h("span.tally", tally)];
      const element = choice(`tile.${toneOf(group)}`, { cell: cell.id, group }, label);
      element.ariaLabel = printable(`${cell.id}, ${group}: ${tally}`);
      return element;
    };
    const scope = cell.scope && h("small.muted", cell.scope);
    return h(
      "tr",
      h("th", { scope: "row" }, choice("name", { cell: cell.id }, cell.id), scope),
      h("td", badge(cell.verdict)),
      groups.map((group) => h("td", cell.groups.has(group) && tile(group))),
    );
  }

  if (cells.length === 0) return null;
  const headings = ["cell", "verdict", ...groups.map((group) => choice("name", { group }, group))];
  const head = h("thead", h("tr", headings.map((heading) => h("th", { scope: "col" }, heading))));
  const grid = h("div.card.grid", h("table", head, h("tbody", cells.map(row))));
  const [threaded, ...reasons] = record.threading;
  const threads = threaded && h("p.muted", { id: "threads" }, threaded, reasons.map((reason) => h("span", reason)));
  const element = section("grid", "Cells", grid, threads);
  showCount(element, cells.length, cells.length);
  return element;
}

function setupSection() {
  const steps = cells.flatMap((cell) =>
    cell.setup.map(([command, outcome, ms, output]) => ({ cell, command, outcome, ms, output })),
  );
  const render = ({ cell, command, outcome, ms, output }, { id }) => {
    const summary = [badge(outcome), h("span.what.id", command), h("span.where", cell.id)];
    return disclosure(id, [summary, h("span.time", duration(ms))], () =>
      output ? block(output) : h("p.muted", "It printed nothing."),
    );
  };
  const isShown = ({ cell, command, outcome, output }) =>
    isCellShown(cell) && holdsSearch(cell.id, command, outcome, output);
  return listSection("setup", "Set-up", numbered(steps), render, isShown);
}

/** What plugins printed in pytest's summary, and the lines that `-r` asks for. */
function pytestSection() {
  const said = cells.filter((cell) => cell.fromPytest).map((cell) => ({ cell }));
  const render = ({ cell }, { id, items }) =>
    disclosure(id, h("span.id", cell.id), () => block(cell.fromPytest), items.length === 1);
  const isShown = ({ cell }) => isCellShown(cell) && holdsSearch(cell.id, cell.fromPytest);
  return listSection("from-pytest", "From pytest", numbered(said), render, isShown);
}

function environmentsSection() {
  const table = ([title, entries]) => {
    const list = definitions(Object.entries(entries));
    return list && h("div", h("h3", title), list);
  };
  const render = (cell, { id }) =>
    disclosure(id, [h("span.id", cell.id), h("span.what.muted", cell.ranOn || "nothing measured")], () =>
      h("div.tables", Object.entries(cell.tables).map(table)),
    );
  return listSection("ran-on", "Ran on", cells, render, isCellShown, 20);
}
