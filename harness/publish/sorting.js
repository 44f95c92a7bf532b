// Sorts the leaderboard by the column whose heading is pressed. Empty cells go last in either direction.
const headings = [...document.querySelectorAll("#leaderboard th")];
const body = document.querySelector("#leaderboard tbody");
headings.forEach((heading, column) => heading.querySelector("button").addEventListener("click", () => {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headings.forEach(other => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const key = row => row.cells[column].dataset.key;
  const order = heading.matches(".number") ? (a, b) => a - b : (a, b) => a.localeCompare(b, "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => !key(a) - !key(b) || sign * order(key(a), key(b))));
}));
