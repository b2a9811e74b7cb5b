// Where the time went: one lane for each cell, and one for each of its workers.

// In the order of painting.
const PHASES = {
  prepare: "environment and queue",
  startup: "start-up",
  other: "imports, waiting, exit",
  test: "tests",
  failure: "failures",
};
const TRACK = 1000; // units across a lane
const LANES_A_PAGE = 40;

function workerLanes(cell) {
  const ran = new Map([...cell.workers.keys()].map((id) => [id, []]));
  for (const test of cell.tests) {
    for (const { worker, at, ms, outcome } of test.attempts ?? [test]) {
      const phase = FAILING.has(outcome) ? "failure" : "test";
      if (at !== null) ran.get(worker)?.push({ phase, from: at, to: at + ms, test });
    }
  }
  return [...cell.workers.values()].map((worker) => {
    const results = ran.get(worker.id).sort((a, b) => a.from - b.from);
    const from = worker.started;
    // The workers of a run that was killed have no end.
    const to = worker.ended ?? results.at(-1)?.to ?? worker.ready ?? from;
    const ready = worker.ready ?? results[0]?.from ?? to;
    const spans = [{ phase: "startup", from, to: ready }, { phase: "other", from: ready, to }];
    return { cell, worker, from, to, spans: spans.concat(results) };
  });
}

function cellLanes(cell) {
  const lanes = workerLanes(cell).sort((a, b) => a.from - b.from);
  const from = cell.started ?? lanes[0]?.from;
  if (from === undefined) return [];
  const to = lanes.reduce((last, lane) => Math.max(last, lane.to), cell.ended ?? from);
  const prepare = { phase: "prepare", from, to: lanes[0]?.from ?? to };
  return [{ cell, from, to, spans: [prepare] }, ...lanes];
}

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** One path a phase, with touching spans joined, so a lane's size does not grow with its tests. */
function track(lane, start, length) {
  const x = (ms) => Math.round(((ms - start) / length) * TRACK);
  const image = svg("svg", { viewBox: `0 0 ${TRACK} 1`, preserveAspectRatio: "none" });
  for (const phase of Object.keys(PHASES)) {
    const runs = [];
    for (const span of lane.spans.filter((span) => span.phase === phase)) {
      const from = x(span.from);
      const to = Math.max(x(span.to), from + (phase === "failure" ? 5 : 1));
      const last = runs.at(-1);
      if (last && from <= last[1]) last[1] = Math.max(last[1], to);
      else runs.push([from, to]);
    }
    const d = runs.map(([from, to]) => `M${from} 0H${to}V1H${from}Z`).join("");
    if (d) image.append(svg("path", { d, class: phase }));
  }
  const element = h("div.track", { role: "img", ariaLabel: describe(totals([lane])) }, image);
  element.onpointermove = ({ clientX }) => {
    const { left, width } = element.getBoundingClientRect();
    const at = start + ((clientX - left) / width) * length;
    const slack = (2 * length) / width;
    const near = lane.spans.filter(({ from, to }) => from - slack <= at && at <= to + slack);
    const span = near.find(({ phase }) => phase === "failure") ?? near.at(-1);
    const named = span?.test && `${texts[span.test.id]}, ${duration(span.to - span.from)}`;
    element.title = printable(named ?? element.ariaLabel);
  };
  return element;
}

function totals(lanes) {
  const sums = Object.fromEntries(Object.keys(PHASES).map((phase) => [phase, 0]));
  for (const { spans } of lanes) {
    for (const { phase, from, to } of spans) sums[phase] += Math.max(0, to - from);
  }
  sums.other = Math.max(0, sums.other - sums.test - sums.failure); // it lies under the tests
  return Object.entries(sums).filter(([, ms]) => ms > 0);
}

const describe = (sums) => sums.map(([phase, ms]) => `${PHASES[phase]} ${duration(ms)}`).join("; ");

function ticks(length) {
  const steps = [1, 10, 100, 1000].flatMap((ms) => [ms, 2 * ms, 5 * ms]);
  steps.push(...[10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600].map((seconds) => seconds * 1000));
  const step = steps.find((ms) => length / ms <= 5) ?? Math.ceil(length / 5 / 3.6e6) * 3.6e6;
  return Array.from({ length: Math.ceil((0.92 * length) / step) }, (_, index) => {
    const label = h("span", index ? duration(index * step) : "0");
    label.style.left = `${((index * step) / length) * 100}%`;
    return label;
  });
}

/** The workers that the filter lets through, each cell's own lane before them. */
function shownLanes(all) {
  const isShown = ({ cell, worker, spans }) =>
    isCellShown(cell) &&
    (!filter.group || worker.group === filter.group) &&
    (!filter.worker || worker.id === filter.worker) &&
    (!choosesResults() || spans.some(({ test }) => test?.isShown));
  const workers = new Set(all.filter((lane) => lane.worker && isShown(lane)));
  const busy = new Set([...workers].map((lane) => lane.cell));
  const needsWorker = filter.group || filter.worker || choosesResults();
  const isCellLaneShown = (cell) => (needsWorker ? busy.has(cell) : isCellShown(cell));
  return all.filter((lane) => (lane.worker ? workers.has(lane) : isCellLaneShown(lane.cell)));
}

function timelineSection() {
  const all = numbered(cells.flatMap(cellLanes));
  if (all.length === 0) return null;
  let start, length;

  function render(lane, { index }) {
    const { cell, worker } = lane;
    const time = h("span.time", duration(lane.to - lane.from));
    const cellName = h("span.id", cell.id);
    if (!worker) return h("div", h("div.lane.first", cellName, track(lane, start, length), time));
    const name = button("name", () => showTests({ cell: cell.id, worker: worker.id }), worker.group);
    name.title = printable(`Show the tests of worker ${worker.id} in ${cell.id}`);
    const exit = worker.exit || (worker.ended === null ? "no end recorded" : "");
    const row = h("div.lane", name, track(lane, start, length), time, h("span.exit", exit), logLink(worker));
    return h("div", index % LANES_A_PAGE === 0 && h("div.lane.first", cellName), row);
  }

  const legend = h("p.legend");
  const axis = h("div.axis", { ariaHidden: "true" });
  const list = pagedList("timeline", LANES_A_PAGE, render, "No worker matches.");
  list.element.prepend(h("div.lane.scale", axis));
  onRedraw(() => {
    const lanes = shownLanes(all);
    start = lanes.reduce((least, lane) => Math.min(least, lane.from), Infinity);
    length = lanes.reduce((most, lane) => Math.max(most, lane.to - start), 1);
    const key = ([phase, ms]) => h("span", h(`i.${phase}`), `${PHASES[phase]} `, h("b", duration(ms)));
    fill(legend, h("span", "All lanes together:"), totals(lanes).map(key));
    fill(axis, ticks(length));
    legend.hidden = axis.hidden = lanes.length === 0;
    list.show(lanes);
  });
  return section("timeline", "Timeline", legend, list.element);
}
