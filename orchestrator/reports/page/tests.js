// The list of results, with its search and filters.

const BLOCKS = {
  diagnosis: "Out-of-memory diagnosis",
  details: "Details",
  output: "Captured output",
  subtests: "Subtests",
  properties: "Properties",
};
const FACTS = {
  rate: "Failed in",
  copies: "Copies that failed",
  fixtures: "Fixtures they shared",
  serial: "On one thread because",
  leak: "Kept",
  known: "Known failure",
};

/** Where report.json lies, as a word for the reader's shell. Only the browser knows that. */
function recordPath() {
  if (location.protocol !== "file:") return "DOWNLOADED/report.json";
  const { host, pathname } = new URL("report.json", location);
  const path = (host && `//${host}`) + unescapePath(pathname);
  const onWindows = path.match(/^\/([A-Za-z]:\/.*)/);
  if (onWindows) return `"${onWindows[1]}"`;
  return /^[\w@%+=:,./-]+$/.test(path) ? path : `'${path.replaceAll("'", `'"'"'`)}'`;
}

function unescapePath(path) {
  try {
    return decodeURIComponent(path);
  } catch {
    return path; // it is not UTF-8
  }
}

function commandLine(label, text) {
  const code = h("code", text);
  const copy = button("plain", copyIt, "Copy");
  async function copyIt() {
    getSelection().selectAllChildren(code); // to copy by hand where the clipboard is refused
    try {
      await navigator.clipboard.writeText(code.textContent);
      fill(copy, "Copied");
    } catch {
      fill(copy, "Selected");
    }
    setTimeout(() => fill(copy, "Copy"), 1500);
  }
  return h("div", h("h3", label), h("div.command", code, copy));
}

/** pytest prints a test's whole source before its error, so a long box opens at the error. */
function traceback(text) {
  const parts = text.split(/((?:^E .*\n?)+)/m);
  const box = block(parts.map((part, index) => (index % 2 ? h("span.raised", part) : part)));
  requestAnimationFrame(() => {
    const error = box.querySelector(".raised:last-of-type");
    if (error) box.scrollTop = topOf(error) - topOf(box) - box.clientHeight * 0.6;
  });
  return box;
}

function resultBody(cell, result) {
  const { notes } = result;
  const noted = (labels, render) =>
    Object.keys(labels).filter((key) => notes[key]).map((key) => render(labels[key], texts[notes[key]], key));
  const log = logLink(cell.workers.get(result.worker));
  const facts = [
    ["Message", !notes.details && texts[result.message]],
    ["Threads", result.threads],
    ["Worker", result.worker && [result.worker, log && [" · ", log]]],
    ...noted(FACTS, (label, text) => [label, text]),
  ];
  return [
    noted(BLOCKS, (label, text, key) => h(`div.${key}`, h("h3", label), key === "details" ? traceback(text) : block(text))),
    notes.rerun && [
      commandLine("Run it again, in your checkout", texts[notes.rerun]),
      commandLine(
        "Or repeat it there as it ran, with the recorded packages and order",
        `orchestrator repro ${recordPath()} ${texts[notes.repro]}`,
      ),
    ],
    h("p.facts", facts.map(([name, value]) => value && h("span", h("span.muted", name), " ", value))),
  ];
}

function resultSummary(result, name, where) {
  const message = result.message && h("span.message", texts[result.message]);
  return [
    badge(result.outcome),
    h("span.what", h("span.id", name), message),
    h("span.where", where),
    h("span.time", result.at === null && !result.ms ? "" : duration(result.ms)),
  ];
}

function testBody(test, rowId) {
  const { cell, attempts } = test;
  if (!attempts) return resultBody(cell, test);
  const render = (attempt, { id }) =>
    disclosure(id, resultSummary(attempt, `attempt ${attempt.number}`), () => resultBody(cell, attempt));
  const id = `${rowId}-attempts`;
  const list = pagedList(id, 10, render).show(attempts);
  return [resultBody(cell, test), h("div.attempts", { id }, h("h3", "Attempts"), list)];
}

function testRow(test, { id, items }) {
  const summary = resultSummary(test, texts[test.id], `${test.cell.id} · ${test.group}`);
  return disclosure(id, summary, () => testBody(test, id), items.length === 1);
}

function outcomeChips() {
  const present = new Set(tests.map((test) => test.outcome));
  const kinds = new Set(OUTCOMES.filter((outcome) => present.has(outcome)).map(kindOf));
  return ["", ...kinds].map((kind) => {
    const chip = button("chip", () => toggleFilter({ outcome: kind }));
    onRedraw(() => {
      fill(chip, kind || "all", " ", h("span.muted", number(outcomeCounts.get(kind) ?? 0)));
      chip.ariaPressed = String(filter.outcome === kind);
    });
    return chip;
  });
}

function testsSection() {
  const search = h("input", {
    id: "search",
    type: "search",
    placeholder: "Search ids, outcomes, groups, messages and output  ( / )",
    ariaLabel: "Search the results",
    autocomplete: "off",
    spellcheck: false,
    // A search is one step of the browser's history, not one for each letter.
    oninput: () => setFilter({ search: search.value }, { replace: filter.search !== "" }),
  });
  const remarks = h("div");
  const list = pagedList("tests", 15, testRow, "No test matches.");
  const controls = h("div.controls", search, outcomeChips());
  const element = section("tests", "Tests", controls, remarks, list.element);
  onRedraw(() => {
    if (search.value !== filter.search) search.value = filter.search;
    const notes = cells.filter(isCellShown).map((cell) => cell.withoutGpu.get(filter.group)?.note);
    fill(remarks, [...new Set(notes)].map((note) => note && h("p.callout.warn", note)));
    showCount(element, shownTests.length, tests.length);
    list.show(shownTests).hidden = shownTests.length === 0 && notes.some(Boolean);
  });
  return element;
}
