// What the reader has chosen to see. It stands in the address, so that a reload, a copy of the
// address and the Back button all bring the same view.

const NO_FILTER = { cell: "", group: "", worker: "", test: "", cause: "", outcome: "", search: "" };
const ROWS = "section > .card > .rows > [id]";
const filter = { ...NO_FILTER };
const opened = new Map(); // by a row's id, whether the reader opened or shut it
const pages = new Map(); // by a list's name, its page from 0
let place = ""; // the id of the row or section that a copied address opens at
let rowToKeep = ""; // during a redraw, the id of the row that the reader is on

const painters = [];
const onRedraw = (painter) => painters.push(painter);
const redraw = () => painters.forEach((painter) => painter());
const byId = (id) => document.getElementById(id);
const topOf = (element) => element.getBoundingClientRect().top;

function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  for (const name of Object.keys(filter)) filter[name] = address.get(name) ?? "";
  place = address.get("at") ?? "";
  opened.clear();
  pages.clear();
  for (const [name, value] of address) {
    if (name === "open" || name === "shut") opened.set(value, name === "open");
    if (name.startsWith("page-")) pages.set(name.slice("page-".length), parseInt(value) - 1 || 0);
  }
}

function writeAddress(newPlace, { replace = false } = {}) {
  place = newPlace;
  for (const id of opened.keys()) if (!byId(id)) opened.delete(id);
  const pairs = [
    ...Object.entries(filter),
    ...[...pages].map(([name, page]) => [`page-${name}`, page && page + 1]),
    ...[...opened].map(([id, isOpen]) => [isOpen ? "open" : "shut", id]),
    ["at", place],
  ];
  const hash = `#${new URLSearchParams(pairs.filter(([, value]) => value))}`;
  if (hash !== (location.hash || "#")) writeHistory(replace ? "replaceState" : "pushState", hash);
}

/** The state marks an address as seen, which tells Back and a reload from one that was pasted. */
function writeHistory(method, hash) {
  try {
    history[method]("seen", "", hash);
  } catch {
    // A sandboxed viewer has no history to write to, and the page works without one.
  }
}

function isInSight(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > byId("bar").getBoundingClientRect().bottom && top < innerHeight;
}

function scrollUnderBar(element) {
  scrollBy(0, topOf(element) - byId("bar").offsetHeight - 8);
}

/** Give the focus to a row or a section, so that Tab goes on from there. */
function focusOn(element) {
  const target = element.querySelector(":scope > summary") ?? Object.assign(element, { tabIndex: -1 });
  target.focus({ preventScroll: true });
}

/** The control or row that has the focus, or else a row that the reader opened. */
function readersPlace() {
  const focused = document.activeElement.closest("section *");
  if (focused && isInSight(focused)) return focused.closest(ROWS) ?? focused;
  return [...document.querySelectorAll(ROWS)].find((row) => opened.get(row.id) && isInSight(row));
}

/** The section that the reader last went to, if it is still in sight, or else the first that is. */
function readersSection() {
  const sections = [...document.querySelectorAll("section")];
  const inSight = sections.filter(isInSight);
  return inSight.find((element) => element.contains(byId(place))) ?? inSight[0] ?? sections[0];
}

/** Lists grow and shrink. What the reader is on stays where it is, and the focus is not lost. */
function setFilter(changes, options) {
  if (isInForce(changes)) return;
  const focused = document.activeElement;
  const before = readersPlace();
  const section = before?.closest("section") ?? readersSection();
  const [top, sectionTop] = [before && topOf(before), topOf(section)];
  if (before?.open) opened.set(before.id, true);
  Object.assign(filter, changes);
  pages.clear();
  rowToKeep = before?.id ?? "";
  redraw();
  rowToKeep = "";
  const after = before?.isConnected ? before : byId(before?.id);
  if (after) scrollBy(0, topOf(after) - top);
  else if (scrollY > 0) scrollBy(0, topOf(section) - sectionTop);
  if (!isInSight(section)) scrollUnderBar(section);
  if (!focused.isConnected && document.activeElement === document.body) focusOn(after ?? section);
  writeAddress(after?.open ? after.id : section.id, options);
}

const isInForce = (only) => Object.entries(only).every(([name, value]) => filter[name] === value);

/** Add to the filter, or take out again what is in it already. */
function toggleFilter(only) {
  const changes = isInForce(only) ? Object.fromEntries(Object.keys(only).map((name) => [name, ""])) : only;
  // A worker belongs to one cell and group, so with any other it would match nothing.
  setFilter("cell" in only || "group" in only ? { ...changes, worker: "" } : changes);
}

/** Narrow the filter from elsewhere on the page, and go to the list of tests. */
function showTests(only) {
  Object.assign(filter, only);
  pages.clear();
  redraw();
  writeAddress("tests");
  focusOn(byId("tests").querySelector(ROWS) ?? byId("tests"));
  scrollUnderBar(byId("tests"));
}
