// Which results the filter lets through. All of its parts apply together, and to every list.

let shownTests = tests;
let outcomeCounts = new Map(); // what each outcome's chip would show
let lowerTexts;

const kindOf = (outcome) => (FAILING.has(outcome) ? "failing" : outcome);
const searchWords = () => filter.search.toLowerCase().split(/\s+/).filter(Boolean);
const isCellShown = (cell) => !filter.cell || cell.id === filter.cell;
/** Whether the filter asks something of the results themselves, apart from where they ran. */
const choosesResults = () => Boolean(filter.test || filter.cause || filter.outcome || filter.search.trim());

/** For what is not a result: whether these texts hold every word of the search. */
function holdsSearch(...all) {
  const text = all.join("\n").toLowerCase();
  return searchWords().every((word) => text.includes(word));
}

function matcher(word) {
  lowerTexts ??= texts.map((text) => text.toLowerCase());
  const hits = lowerTexts.map((text) => text.includes(word));
  const holds = (text) => text.toLowerCase().includes(word);
  const hitCells = new Set(cells.filter((cell) => holds(cell.id)));
  const names = [...OUTCOMES, ...cells.flatMap((cell) => [...cell.groups.keys()])];
  const hitNames = new Set(names.filter(holds));
  const warnedOf = (cell) => new Set(cell.warnings.flatMap(([text, , ids]) => (holds(text) ? ids : [])));
  const warned = new Map(cells.map((cell) => [cell, warnedOf(cell)]));
  const says = ({ outcome, message, notes }) =>
    hitNames.has(outcome) ||
    hits[message] ||
    // The commands would match "run" or "test" for every failure.
    (notes !== NO_NOTES && Object.keys(notes).some((key) => key !== "rerun" && key !== "repro" && hits[notes[key]]));
  return (test) =>
    hits[test.id] ||
    hitCells.has(test.cell) ||
    hitNames.has(test.group) ||
    says(test) ||
    test.attempts?.some(says) ||
    warned.get(test.cell).has(texts[test.id]);
}

function isInGroup(test, group) {
  if (test.group === group) return true;
  const { withoutGpu } = test.cell;
  return withoutGpu.get(group)?.isAmongOthers && withoutGpu.has(test.group);
}

function applyFilter() {
  const { group, worker, test: id, cause, outcome } = filter;
  const matchers = searchWords().map(matcher);
  const passes = (test) =>
    isCellShown(test.cell) &&
    (!group || isInGroup(test, group)) &&
    (!id || texts[test.id] === id) &&
    (!cause || test.cause?.number === Number(cause)) &&
    (!worker || (test.attempts ?? [test]).some((attempt) => attempt.worker === worker)) &&
    matchers.every((matches) => matches(test));
  outcomeCounts = new Map();
  for (const test of tests) {
    const kind = kindOf(test.outcome);
    const isFound = Boolean(passes(test));
    if (isFound) for (const key of ["", kind]) outcomeCounts.set(key, (outcomeCounts.get(key) ?? 0) + 1);
    test.isShown = isFound && (!outcome || kind === outcome);
  }
  shownTests = tests.filter((test) => test.isShown);
}

/** The parts in force stay in sight at the top of the window, each with a way to drop it. */
function showFilter() {
  const parts = Object.entries(filter).filter(([, value]) => value);
  const chip = ([name, value]) => {
    const element = button("chip", () => setFilter({ [name]: "" }), h("span.muted", name), ` ${value} ×`);
    return Object.assign(element, { ariaLabel: printable(`Drop the filter ${name} ${value}`) });
  };
  const clear = button("plain", () => setFilter(NO_FILTER), "Clear all (Esc)");
  const focused = [...byId("filters").children].indexOf(document.activeElement);
  const chips = parts.map(chip);
  fill(byId("filters"), chips, clear).hidden = parts.length === 0;
  if (focused >= 0) (chips[focused] ?? chips.at(-1))?.focus({ preventScroll: true });
}

// Before the sections' own painters, which read what these have worked out.
onRedraw(applyFilter);
onRedraw(showFilter);
