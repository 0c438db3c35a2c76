const byName = new Intl.Collator("en", { numeric: true }).compare;

function sort(heading) {
  const table = heading.closest("table"), isFigure = heading.classList.contains("figure");
  const before = heading.getAttribute("aria-sort");
  const descends = before ? before === "ascending" : isFigure;
  table.querySelectorAll("th").forEach((each) => each.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", descends ? "descending" : "ascending");

  const cell = (row) => row.cells[heading.cellIndex];
  const value = (row) => parseFloat(cell(row).dataset.value ?? cell(row).textContent);
  // What has no figure stays last both ways, so that a failure never tops a column.
  const isAbsent = (row) => (isFigure ? Number.isNaN(value(row)) : cell(row).textContent === "-");
  const order = isFigure ? (a, b) => value(a) - value(b) : (a, b) => byName(cell(a).textContent, cell(b).textContent);
  const rows = [...table.tBodies[0].rows];
  const known = rows.filter((row) => !isAbsent(row)).sort((a, b) => (descends ? order(b, a) : order(a, b)));
  table.tBodies[0].append(...known, ...rows.filter(isAbsent));
}

function filter() {
  const terms = document.getElementById("search").value.toLowerCase().split(",").map((each) => each.trim()).filter(Boolean);
  const hidesFlagged = document.getElementById("unflagged").checked;
  for (const section of document.querySelectorAll("section")) {
    const chosen = [...section.querySelectorAll("select")].filter((each) => each.value);
    // A term that names one of a table's columns keeps all its rows.
    const headings = section.querySelector("thead").textContent.toLowerCase();
    for (const row of section.querySelector("tbody").rows) {
      const names = [...row.querySelectorAll("td:not(.figure)")].map((cell) => cell.textContent.toLowerCase());
      const matches = !terms.length || terms.some((term) => [headings, ...names].some((name) => name.includes(term)));
      const isFlagged = [...row.querySelectorAll("sup")].some((mark) => mark.textContent === "!");
      const isChosen = chosen.every((each) => row.cells[each.dataset.column].textContent === each.value);
      row.hidden = !matches || !isChosen || (hidesFlagged && isFlagged);
    }
  }
}

document.querySelectorAll("th").forEach((heading) => heading.addEventListener("click", () => sort(heading)));
for (const form of document.forms) {
  form.addEventListener("input", filter);
  form.addEventListener("change", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
}
window.addEventListener("pageshow", filter);
