// Building blocks. Every string reaches the page through `h` or `fill`, and so only as text.

const COLOUR_CODES = /\x1b\[[0-9;]*m/g;
// Control characters, halves of a surrogate pair, and the marks that reorder what follows them.
const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]/gu;

function printable(text) {
  const spell = (character) => {
    const code = character.charCodeAt(0).toString(16).padStart(2, "0");
    return (code.length > 2 ? "\\u" : "\\x") + code;
  };
  return text.replace(COLOUR_CODES, "").replaceAll("\r\n", "\n").replace(UNPRINTABLE, spell);
}

/** Replace an element's children. Lists are flattened, and what is falsy is left out. */
function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child) element.append(child instanceof Node ? child : printable(String(child)));
  }
  return element;
}

/** A new element, from "tag.class.class", an optional table of properties, and its children. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

const button = (classes, onclick, ...label) => h(`button.${classes}`, { onclick }, label);
const badge = (word) => h(`span.badge.${tone(word)}`, word);
const block = (text) => h("pre", { tabIndex: 0 }, text); // focusable, so that keys can scroll it
const number = new Intl.NumberFormat("en").format;
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const joined = (separator, parts) => parts.filter(Boolean).join(separator);

function duration(ms) {
  if (ms > 0 && ms < 1) return `${Number(ms.toPrecision(1))} ms`;
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60000) return `${Number((ms / 1000).toFixed(ms < 10000 ? 2 : 1))} s`;
  const seconds = Math.round(ms / 1000);
  const minutes = Math.floor(seconds / 60);
  const rest = (count, unit) => (count ? ` ${count} ${unit}` : "");
  if (minutes < 60) return `${minutes} min${rest(seconds % 60, "s")}`;
  return `${Math.floor(minutes / 60)} h${rest(minutes % 60, "min")}`;
}

function section(id, title, ...children) {
  const element = h("section", { id }, h("h2", title, h("span.count")), children);
  element.dataset.title = title;
  return element;
}

function definitions(pairs) {
  const known = pairs.filter(([, value]) => value);
  return known.length > 0 && h("dl", known.map(([name, value]) => [h("dt", name), h("dd", value)]));
}
