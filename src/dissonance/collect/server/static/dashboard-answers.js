// The dashboard's sections for the gold on practice images, and for rejected and accepted guesses.

import { setChildren, h } from "./dom.js";
import { fetchJson, sendCommand, openPreview } from "./dashboard-server.js";
import {
  createActionButton,
  formatCount,
  createHint,
  formatNumber,
  createComponent,
  createSection,
  syncChildren,
  showMessage,
} from "./dashboard-parts.js";

const PAGE_SIZE = 30;

/** A practice image, with its gold segments outlined. */
async function drawGold(frame, { image, label, gold }) {
  const { png, outlines } = await fetchJson("picture", { image });
  const picture = h("img", { src: `data:image/png;base64,${png}`, alt: label });
  await picture.decode();
  const viewBox = `0 0 ${picture.naturalWidth} ${picture.naturalHeight}`;
  const marks = gold.map((segment) => h("path", { d: outlines[segment].path }));
  frame.append(h("div", {}, picture, h("svg", { viewBox, "aria-hidden": "true" }, marks)));
}

async function removeGold({ image }) {
  if (confirm(`Remove the gold from ${image}? New runs will not be checked on it.`))
    await sendCommand("remove_gold", { image });
}

function createGoldCard(practice) {
  const frame = h("div.frame");
  const options = { kind: ".quiet", subject: practice.image };
  const marked = practice.gold.length > 0;
  drawGold(frame, practice);
  return h(
    "div.practice",
    {},
    frame,
    h(
      "p",
      {},
      practice.label,
      h("small", {}, marked ? ` ${formatCount(practice.gold.length, "piece", "pieces")}` : " no gold"),
    ),
    h(
      "p",
      {},
      createActionButton(
        marked ? "Mark again" : "Mark",
        () => openPreview("gold", [practice.image]),
        options,
      ),
      marked && createActionButton("Remove", () => removeGold(practice), options),
    ),
  );
}

export const createGoldSection = () =>
  createComponent(
    (data) => data.practice.length > 0 && data.practice,
    (images) =>
      createSection(
        [
          "Gold",
          h("small", {}, ` ${images.filter((image) => image.gold.length).length} of ${images.length} marked`),
        ],
        createHint(
          "Gold is the pieces that you chose on a practice image. People in select are checked against it.",
        ),
        h("div.gallery", {}, images.map(createGoldCard)),
        h(
          "div.actions",
          {},
          createActionButton("Mark gold", () => openPreview("gold")),
        ),
      ),
  );

async function setAccepted({ label, guess }, accepted) {
  const { sooner, later } = await sendCommand("accept", { label, guess, accepted });
  const message = accepted
    ? `“${guess}” now counts as ${label}. Trials recognised sooner: ${sooner}.`
    : `“${guess}” no longer counts as ${label}. Trials recognised later, or revoked: ${later}.`;
  showMessage(message, () => setAccepted({ label, guess }, !accepted));
}

function drawGuessRow(row, { accepts, verb, participle }) {
  const options = { kind: ".quiet", subject: `${row.guess} for ${row.label}` };
  const control = row.isRemoved
    ? createActionButton(participle, () => {}, options)
    : createActionButton(verb, () => setAccepted(row, accepts), options);
  control.setAttribute("aria-disabled", Boolean(row.isRemoved));
  return h(
    "li.guess",
    {},
    h("span", {}, h("b", {}, row.guess), ` for ${row.label}`),
    h("small", {}, row.people && formatCount(row.people, "person", "people")),
    control,
  );
}

/** A row that leaves `data[field]` stays, disabled, until the filter changes, so that no other row moves. */
function createGuessList({ field, title, description, ...rowOptions }) {
  const getKey = (row) => JSON.stringify([row.label, row.guess]);
  const list = h("ul.rows", { "aria-label": title });
  const search = h("input", {
    type: "search",
    "aria-label": `Filter ${field} guesses`,
    placeholder: "Class or guess",
    oninput: resetRows,
  });
  const showAll = h("input", { type: "checkbox", onchange: resetRows });
  const count = h("p.hint");
  const listedRows = new Map();
  let rows = [];

  function resetRows() {
    listedRows.clear();
    setChildren(list);
    drawRows();
  }

  function drawRows() {
    const query = search.value.trim().toLowerCase();
    const matches = rows.filter((row) => `${row.guess} for ${row.label}`.toLowerCase().includes(query));
    for (const [key, row] of listedRows) listedRows.set(key, { ...row, isRemoved: true });
    let listedCount = 0;
    for (const [index, row] of matches.entries()) {
      if (!showAll.checked && index >= PAGE_SIZE && !listedRows.has(getKey(row))) continue;
      listedRows.set(getKey(row), row);
      listedCount++;
    }
    syncChildren(list, listedRows.values(), getKey, (row) => drawGuessRow(row, rowOptions));
    count.textContent = `Showing ${formatNumber(listedCount)} of ${formatNumber(rows.length)}.`;
    count.hidden = listedCount === rows.length;
  }

  const filters = h("div.actions", {}, search, h("label", {}, showAll, " Show all"), count);
  const element = createSection(title, createHint(description), filters, list);
  function update(data) {
    rows = data[field];
    drawRows();
    element.hidden = rows.length + listedRows.size === 0;
  }
  return { element, update };
}

export const createRejectedGuesses = () =>
  createGuessList({
    field: "rejected",
    title: "Rejected guesses",
    description:
      "The most frequent are first. " +
      "Accept adds a guess to its class's synonyms in study.toml, and scores everyone's guesses again.",
    accepts: true,
    verb: "Accept",
    participle: "Accepted",
  });

export const createAcceptedGuesses = () =>
  createGuessList({
    field: "accepted",
    title: "Accepted guesses",
    description:
      "Remove takes a guess out of the synonyms in study.toml, and scores everyone's guesses again.",
    accepts: false,
    verb: "Remove",
    participle: "Removed",
  });
