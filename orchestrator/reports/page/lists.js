// Rows that open and lists with pages. Their state goes into the address.

/** Give each item the number that its row's id is made of. */
function numbered(items) {
  items.forEach((item, index) => (item.number = index + 1));
  return items;
}

/** A row that opens. Its body is built when it is first seen. */
function disclosure(id, summary, body, isOpenAtFirst = false) {
  const element = h("details", { open: opened.get(id) ?? isOpenAtFirst }, h("summary", summary));
  const build = () => {
    if (element.open && element.children.length === 1) element.append(h("div.body", body()));
  };
  element.ontoggle = build;
  element.firstChild.onclick = () => {
    const willOpen = !element.open;
    if (willOpen || isOpenAtFirst) opened.set(id, willOpen);
    else opened.delete(id);
    writeAddress(id);
  };
  build();
  return element;
}

/** A list that keeps one page of its items in the document, however many there are. */
function pagedList(name, size, render, empty = "") {
  let items = [];
  let page = 0;
  const rows = h("div.rows");
  const status = h("span.muted", { role: "status" });
  const lastPage = () => Math.max(0, Math.ceil(items.length / size) - 1);
  const moves = { First: () => 0, Previous: () => page - 1, Next: () => page + 1, Last: lastPage };
  const buttons = Object.entries(moves).map(([label, to]) => button("plain", () => turn(to()), label));
  const footer = h("div.pager", status, buttons);
  const element = h("div.card", rows, footer);
  const idOf = (item) => `${name}-${item.number}`;

  function row(item, index) {
    const id = idOf(item);
    return Object.assign(render(item, { id, index, items }), { id });
  }

  function draw(wanted) {
    page = Math.min(Math.max(wanted, 0), lastPage());
    pages.set(name, page);
    const start = page * size;
    const shown = items.slice(start, start + size);
    fill(rows, shown.map((item, index) => row(item, start + index)));
    const range = `${number(start + 1)}–${number(start + shown.length)} of ${number(items.length)}`;
    fill(status, items.length ? range : empty);
    footer.classList.toggle("unseen", items.length > 0 && lastPage() === 0);
    buttons.forEach((move, index) => {
      move.hidden = lastPage() === 0;
      // Not `disabled`, which would drop the keyboard's focus at either end.
      move.ariaDisabled = String(page === (index < 2 ? 0 : lastPage()));
    });
  }

  function turn(wanted) {
    draw(wanted);
    writeAddress(name);
    if (!isInSight(rows.firstChild)) scrollUnderBar(element);
  }

  function show(all) {
    items = all;
    const isOurs = rowToKeep.startsWith(`${name}-`);
    const kept = isOurs ? items.findIndex((item) => idOf(item) === rowToKeep) : -1;
    draw(kept >= 0 ? Math.floor(kept / size) : (pages.get(name) ?? 0));
    return element;
  }
  return { element, show };
}

function showCount(element, shown, all) {
  element.dataset.matches = shown === all ? "" : number(shown);
  fill(element.querySelector(".count"), shown === all ? number(all) : `${number(shown)} of ${number(all)}`);
}

/** A section with a list of the items that the filter lets through. With no items, nothing. */
function listSection(id, title, items, render, isShown, size = 10) {
  if (items.length === 0) return null;
  const list = pagedList(id, size, render);
  const element = section(id, title, list.element);
  onRedraw(() => {
    const shown = items.filter(isShown);
    showCount(element, shown.length, items.length);
    list.show(shown).hidden = shown.length === 0;
  });
  return element;
}
