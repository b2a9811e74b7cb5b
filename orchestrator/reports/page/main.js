// Put the page together.

const THEME_KEY = "nox-orchestrator-theme";

/** Some viewers give a page no storage, and there the theme lasts until the next reload. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function setUpTheme() {
  const { style } = document.documentElement;
  style.colorScheme = withStorage((storage) => storage.getItem(THEME_KEY)) ?? "";
  byId("theme").onclick = () => {
    const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : prefersDark;
    style.colorScheme = isDark ? "light" : "dark";
    withStorage((storage) => storage.setItem(THEME_KEY, style.colorScheme));
  };
}

function sectionLink(element) {
  const onclick = (event) => {
    event.preventDefault(); // the link alone would drop the filter from the address
    writeAddress(element.id);
    focusOn(element);
    scrollUnderBar(element);
  };
  const link = h("a", { href: `#at=${element.id}`, onclick });
  onRedraw(() => {
    // Under a filter, the counts say where its matches are.
    const { title, matches } = element.dataset;
    fill(link, title, matches && h("span.count", matches));
  });
  return link;
}

function showAddress() {
  readAddress();
  redraw();
  const target = byId(place);
  if (target) focusOn(target);
  // After a reload or Back, the browser itself goes to where the reader was.
  if (target && !history.state) scrollUnderBar(target);
  writeHistory("replaceState");
}

setUpTheme();
const about = [
  record.epoch && new Date(record.epoch).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" }),
  record.commit && `commit ${record.commit}`,
  `nox-orchestrator ${record.version}`,
];
fill(byId("about"), joined(" · ", about));
fill(byId("main"), [
  adviceBlock(),
  causesSection(),
  gridSection(),
  testsSection(),
  timelineSection(),
  findingSections(),
  pytestSection(),
  setupSection(),
  environmentsSection(),
]);
fill(byId("contents"), [...document.querySelectorAll("section")].map(sectionLink));
showAddress();
addEventListener("popstate", showAddress);

// What Tab reaches must not lie under the bar or under a list's buttons.
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingBlock = `${byId("bar").offsetHeight + 8}px 48px`;
}).observe(byId("bar"));

document.addEventListener("keydown", (event) => {
  const search = byId("search");
  if (event.key === "Escape") {
    event.preventDefault(); // or the search box would clear itself as a step of its own
    setFilter(NO_FILTER);
  } else if (event.key === "/" && event.target !== search && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.select();
    search.focus();
  }
});
