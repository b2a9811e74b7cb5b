// The record that html.py packed.

const packed = document.getElementById("data");
const record = JSON.parse(packed.textContent);
packed.remove();

const { cells, texts } = record;
const FAILING = new Set(record.failing);
const UNSETTLED = new Set(["partial", "flaky", "xpassed", "not-run"]);
const NO_NOTES = {};

/** The class that colours an outcome or a verdict. */
function tone(word) {
  if (FAILING.has(word)) return "bad";
  if (UNSETTLED.has(word)) return "warn";
  return word === "passed" ? "good" : "quiet";
}

function unpackResult(row, from) {
  return {
    outcome: texts[row[from]],
    message: row[from + 1],
    worker: texts[row[from + 2]],
    threads: row[from + 3],
    at: row[from + 4],
    ms: row[from + 5],
    notes: row[from + 6] ?? NO_NOTES,
  };
}

// `id`, `message` and the notes stay numbers into `texts`, which is what makes a search cheap.
function unpackTest(cell, row) {
  const test = unpackResult(row, 2);
  test.cell = cell;
  test.id = row[0];
  test.group = texts[row[1]];
  test.cause = null;
  test.isShown = true;
  if (row[9]) {
    test.attempts = numbered(row[9].map((attempt) => unpackResult(attempt, 0)));
    test.ms = test.attempts.reduce((sum, { ms }) => sum + ms, 0);
  }
  return test;
}

for (const cell of cells) {
  cell.tests = cell.rows.map((row) => unpackTest(cell, row));
  cell.groups = new Map(cell.groups);
  cell.withoutGpu = new Map(cell.withoutGpu);
  cell.workers = new Map(cell.workers.map((worker) => [worker.id, worker]));
  delete cell.rows;
}
numbered(cells);

const causes = numbered(record.causes);
for (const cause of causes) {
  cause.cells = cause.cells.map((position) => cells[position]);
  cause.results = cause.results.map(([cell, position]) => cells[cell].tests[position]);
  for (const test of cause.results) test.cause = cause;
}

const urgency = (outcome) => ["bad", "warn", "good", "quiet"].indexOf(tone(outcome));
const OUTCOMES = record.outcomes.slice().sort((a, b) => urgency(a) - urgency(b));
const RANKS = new Map(OUTCOMES.map((outcome) => [outcome, urgency(outcome)]));
// Failures first. Texts are numbered as they appear, so this keeps a test's cells together.
const tests = cells
  .flatMap((cell) => cell.tests)
  .sort((a, b) => RANKS.get(a.outcome) - RANKS.get(b.outcome) || a.id - b.id);
numbered(tests);

function logLink(worker, label = "log") {
  if (!worker?.log) return null;
  const href = worker.log.split("/").map(encodeURIComponent).join("/");
  return h("a", { href, ariaLabel: printable(`log of worker ${worker.id}`) }, label);
}
