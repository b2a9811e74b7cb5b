// Lists that are worth a look and turn nothing red. An empty one is left out.

function finding(test, remark, { everywhere = false } = {}) {
  const only = { test: texts[test.id], ...(everywhere ? {} : { cell: test.cell.id }) };
  const link = button("name.id", () => showTests(only), texts[test.id]);
  return h(
    "div.row",
    h("span.what", link, remark && h("span.message", remark)),
    !everywhere && [h("span.where", test.cell.id), h("span.time", duration(test.ms))],
  );
}

function resultsSection(id, title, results, remarkOn) {
  return listSection(id, title, results, (test) => finding(test, remarkOn(test)), (test) => test.isShown);
}

function neverRanSection() {
  const entries = new Map(record.neverRan.map((id) => [id, { results: [] }]));
  for (const test of tests) entries.get(test.id)?.results.push(test);
  const render = ({ results: [test] }) => finding(test, texts[test.message] || test.outcome, { everywhere: true });
  const isShown = ({ results }) => results.some((test) => test.isShown);
  return listSection("never-ran", "Never ran", numbered([...entries.values()]), render, isShown);
}

/** A text that several cells share is shown once, with the first place that has it. */
function remarksSection(id, title, remarks, isShown) {
  const alike = new Map(remarks.map(({ text }) => [text, { text, all: [] }]));
  for (const remark of remarks) alike.get(remark.text).all.push(remark);
  const render = ({ text, all }) => {
    const shown = all.filter(isShown);
    const others = shown.reduce((sum, { count }) => sum + count, -1);
    const { where } = shown[0];
    const more = where && others > 0 && ` and ${number(others)} more`;
    return h("div.row", h("span.what.prose", text), h("span.where", where, more));
  };
  return listSection(id, title, numbered([...alike.values()]), render, ({ all }) => all.some(isShown));
}

function noticesSection() {
  const notices = [record, ...cells].flatMap((owner) =>
    owner.notices.map((text) => ({ text, owner, where: owner.id, count: 1 })),
  );
  const isShown = ({ text, owner }) => (owner === record || isCellShown(owner)) && holdsSearch(text, owner.id);
  return remarksSection("notices", "Notices", notices, isShown);
}

function warningsSection() {
  const warnings = cells.flatMap((cell) => {
    const own = new Map(cell.warnings.length ? cell.tests.map((test) => [texts[test.id], test]) : []);
    return cell.warnings.map(([text, count, ids]) => {
      const results = ids.map((id) => own.get(id)).filter(Boolean);
      return { text, cell, count, results, where: ids[0] ?? cell.id };
    });
  });
  // The record names only a warning's first few tests, so others of them may pass the filter.
  const isShown = ({ text, cell, count, results }) =>
    results.some((test) => test.isShown) ||
    (results.length < count && isCellShown(cell) && holdsSearch(text, cell.id));
  return remarksSection("warnings", "Warnings", warnings, isShown);
}

function findingSections() {
  const noted = (id, title, key, prefix) =>
    resultsSection(id, title, tests.filter((test) => test.notes[key]), (test) => prefix + texts[test.notes[key]]);
  const flaky = tests.filter((test) => test.outcome === "flaky");
  const slowest = tests.filter((test) => test.ms > 0).sort((a, b) => b.ms - a.ms);
  return [
    resultsSection("flaky", "Flaky", flaky, (test) => texts[test.message]),
    noted("leaks", "Leaks", "leak", "kept "),
    noted("known", "Known failures", "known", ""),
    neverRanSection(),
    resultsSection("slowest", "Slowest", slowest, ({ attempts }) => attempts && `${attempts.length} attempts together`),
    noticesSection(),
    warningsSection(),
    record.coverage && section("coverage", "Coverage", block(record.coverage)),
  ];
}
