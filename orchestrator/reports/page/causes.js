// All that is red, by cause: the problems, and then the failures that look alike.

const TESTS_ON_FIRST_SCREEN = 12; // with more broken tests than this, a cause names only its first
const CELLS_NAMED = 4;

function cellNames(own) {
  if (own.length === cells.length && own.length > 1) return `all ${own.length} cells`;
  const names = own.slice(0, CELLS_NAMED).map((cell) => cell.id).join(", ");
  return own.length > CELLS_NAMED ? `${names} and ${own.length - CELLS_NAMED} more` : names;
}

/** By a test's id, the cells in which it failed. */
function cellsByTest(results) {
  const found = new Map();
  for (const { id } of results) found.set(id, []);
  for (const { id, cell } of results) found.get(id).push(cell);
  return found;
}

/** Where a cause shows, among the cells that the filter leaves of it. */
const extent = (cause, shown) => (shown.length === cause.cells.length ? cause.where : `in ${cellNames(shown)}`);

function problemRow(cause, { id, items }) {
  const shown = cause.cells.filter(isCellShown);
  const [cell] = shown;
  const summary = [badge("error"), h("span.what", h("span.title", cause.title)), h("span.where", extent(cause, shown))];
  const { details, worker, rerun } = cause.problems[cell ? cause.cells.indexOf(cell) : 0];
  if (!details && !rerun) return h("div.row", summary);
  const body = () => [
    details && block(details),
    rerun && commandLine("Run the cell again, in your checkout", rerun),
    logLink(cell?.workers.get(worker), "The worker's log"),
  ];
  return disclosure(id, summary, body, items.length === 1);
}

function failureRow(cause, { id, items }, namesAllTests) {
  const results = cause.results.filter((test) => test.isShown);
  const members = [...cellsByTest(results)];
  const named = members.slice(0, namesAllTests ? undefined : 1);
  const [example] = results;
  const member = ([test, own]) => h("span.member", h("span.id", texts[test]), h("span.muted", cellNames(own)));
  const shown = [...new Set(results.map((test) => test.cell))];
  const follows = shown.length === cause.cells.length && cause.follows;
  // A title that is only the first result's message gives way to that of the first one shown.
  const title = cause.title === texts[cause.results[0].message] ? texts[example.message] : cause.title;
  const summary = [
    badge(example.outcome),
    h("span.what", h("span.title", title), named.map(member)),
    h("span.where", members.length > 1 ? `${counted(members.length, "test")} ${extent(cause, shown)}` : follows),
  ];
  const showAll = () => showTests({ cause: String(cause.number) });
  const body = () => [
    results.length > 1 &&
      h(
        "p.example",
        h("span", h("span.id", texts[example.id]), h("span.muted", ` in ${example.cell.id}`)),
        button("plain", showAll, `List all ${counted(results.length, "result")}`),
      ),
    testBody(example, id),
  ];
  return disclosure(id, summary, body, items.length === 1);
}

function isCauseShown(cause) {
  if (!cause.problems) return cause.results.some((test) => test.isShown);
  // A problem is about whole cells, so it stays beside any of their groups.
  return (
    !(filter.test || filter.cause || filter.worker) &&
    ["", "failing"].includes(filter.outcome) &&
    (cause.cells.length === 0 || cause.cells.some(isCellShown)) &&
    holdsSearch("error", cause.title, cause.problems[0].details, ...cause.cells.map((cell) => cell.id))
  );
}

function causesSection() {
  let namesAllTests;
  onRedraw(() => {
    const broken = new Set(shownTests.filter((test) => test.cause).map((test) => test.id));
    namesAllTests = broken.size <= TESTS_ON_FIRST_SCREEN;
  });
  const render = (cause, row) => (cause.problems ? problemRow(cause, row) : failureRow(cause, row, namesAllTests));
  return listSection("causes", "Causes", causes, render, isCauseShown, TESTS_ON_FIRST_SCREEN);
}

function adviceBlock() {
  return record.advice.length > 0 && h("div", { id: "advice" }, record.advice.map((text) => h("p.callout", text)));
}
