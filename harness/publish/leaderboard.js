// Filters and sorts the leaderboard. The choices are kept in the address, so Back and a shared link restore them.
const choices = new URLSearchParams(location.search);
const board = document.querySelector("#leaderboard");
const menus = [...board.querySelectorAll("select")];
const groups = [...board.querySelectorAll(".group")];
const chosen = name => menus.find(menu => menu.name === name).value;
const passes = (name, values) => !chosen(name) || values.includes(chosen(name));
const collator = new Intl.Collator("en", { numeric: true });

function filter(group) {
  const rows = [...group.querySelectorAll("tbody tr")];
  for (const row of rows) {
    row.hidden = !passes("device", JSON.parse(row.dataset.devices));
    // A model that several reports timed shows the chosen device's speed, if it has one.
    const timings = [...row.querySelectorAll(".timing")];
    const isChosen = timing => timing.dataset.like === chosen("device");
    timings.forEach(timing => { timing.hidden = timings.some(isChosen) && !isChosen(timing); });
    pointsOf(group, row).forEach(point => point.classList.toggle("faint", row.hidden));
  }
  const isWanted = passes("model", [group.dataset.model]) && passes("text", [group.dataset.text]);
  group.hidden = !isWanted || rows.every(row => row.hidden);
}

// Rows never leave their group. Speeds of one device stay together, as do accuracies on the same items.
// Empty cells go last in either direction.
function sort(group) {
  const headings = [...group.querySelectorAll("th")];
  const column = headings.findIndex(heading => heading.dataset.column === choices.get("sort"));
  const sign = choices.get("order") === "descending" ? -1 : 1;
  headings.forEach(heading => heading.removeAttribute("aria-sort"));
  headings[column]?.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const figure = row => row.cells[column]?.querySelector("[data-key]:not([hidden])")?.dataset;
  const order = headings[column]?.matches(".number") ? (a, b) => a - b : collator.compare;
  const compare = (a, b) => (a && b ? collator.compare(a.like ?? "", b.like ?? "") || sign * order(a.key, b.key) : !a - !b);
  const body = group.querySelector("tbody");
  body.append(...[...body.rows].sort((a, b) => compare(figure(a), figure(b)) || a.dataset.rank - b.dataset.rank));
}

function pointsOf(group, row) {
  return group.querySelectorAll(`.point[data-rank="${row.dataset.rank}"]`);
}

function show() {
  board.dataset.size = chosen("size") || "bits";
  groups.forEach(group => { filter(group); sort(group); });
  board.querySelector("#nothing").hidden = groups.some(group => !group.hidden);
}

function choose(changes) {
  Object.entries(changes).forEach(([name, value]) => (value ? choices.set(name, value) : choices.delete(name)));
  show();
  const address = new URL(location.href);
  address.search = choices;
  history.replaceState(null, "", address);
}

for (const menu of menus) {
  menu.value = choices.get(menu.name) ?? "";
  menu.selectedIndex = Math.max(menu.selectedIndex, 0);  // A link may name what the site no longer has.
  menu.addEventListener("change", () => choose({ [menu.name]: menu.value }));
}
for (const group of groups) {
  for (const heading of group.querySelectorAll("th")) {
    heading.querySelector("button").addEventListener("click", () => choose({
      sort: heading.dataset.column,
      order: heading.getAttribute("aria-sort") === "ascending" ? "descending" : "",
    }));
  }
  for (const row of group.querySelectorAll("tbody tr")) {
    const mark = isMarked => pointsOf(group, row).forEach(point => point.classList.toggle("marked", isMarked));
    row.addEventListener("pointerenter", () => mark(true));
    row.addEventListener("pointerleave", () => mark(false));
  }
}
board.querySelector(".menus").hidden = false;
show();
