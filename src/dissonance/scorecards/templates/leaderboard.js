const root = document.getElementById("leaderboard");
const boards = JSON.parse(root.querySelector("script").textContent);
const [scoreMenu, familyMenu, focusMenu] = root.querySelectorAll("select");
const headers = [...root.querySelectorAll("th")];
const VERDICTS = { "+": ["above", 0], "?": ["cannot tell", 1], "-": ["below", 2] };
const collator = new Intl.Collator("en", { numeric: true });
let sortKey = "rank";
let direction = 1;

// Keeps the menu's choice if `labels` has it.
function fillMenu(menu, labels, defaultLabel) {
  const choice = labels.includes(menu.value) ? menu.value : defaultLabel;
  menu.replaceChildren(...labels.map((label) => new Option(label, label)));
  menu.value = choice;
}

function compareRows(first, second) {
  const [a, b] = [first[sortKey][1], second[sortKey][1]];
  if (a === null || b === null) return (a === null) - (b === null); // Missing values are always last.
  return direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

function renderTable() {
  const { rows, featured, references } = boards[scoreMenu.selectedIndex];
  const listValues = (key) => [...new Set(rows.map((row) => row[key][0]))].sort(collator.compare);
  fillMenu(familyMenu, ["All", ...listValues("family")], "All");
  fillMenu(focusMenu, listValues("model"), featured[0]);
  const focus = rows.find((row) => row.model[0] === focusMenu.value);
  const shown = rows
    .map((row, index) => ({ ...row, verdict: row === focus ? ["", 1] : VERDICTS[focus.verdicts[index]] }))
    .filter((row) => ["All", row.family[0]].includes(familyMenu.value))
    .sort(compareRows);
  const body = root.querySelector("tbody");
  body.replaceChildren();
  for (const row of shown) {
    const element = body.insertRow();
    element.classList.toggle("featured", [...featured, focusMenu.value].includes(row.model[0]));
    for (const header of headers) element.insertCell().textContent = row[header.dataset.key][0];
  }
  for (const header of headers) {
    const order = direction > 0 ? "ascending" : "descending";
    header.setAttribute("aria-sort", header.dataset.key === sortKey ? order : "none");
  }
  root.querySelector("[role=status]").textContent = `${shown.length} of ${rows.length} models. ${references}`;
}

fillMenu(scoreMenu, boards.map((board) => board.label), boards[0].label);
root.addEventListener("change", renderTable);
for (const header of headers) {
  header.addEventListener("click", () => {
    direction = header.dataset.key === sortKey ? -direction : 1;
    sortKey = header.dataset.key;
    renderTable();
  });
}
renderTable();
