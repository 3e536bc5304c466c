// The top of the dashboard: the study's links and controls, and how far each task has come.

import { h, formatPercent } from "./dom.js";
import { sendRequest, sendCommand, baseUrl, getPublicUrl, openPreview } from "./dashboard-server.js";
import {
  createActionButton,
  capitalize,
  createCopyButton,
  formatCount,
  createHint,
  formatMoney,
  formatNumber,
  createComponent,
  createSection,
  syncChildren,
  showMessage,
  renderInlineCode,
  formatLabel,
} from "./dashboard-parts.js";

export const createHeading = () =>
  createComponent(
    ({ title, paused, simulated }) => ({ title, paused, simulated }),
    ({ title, paused, simulated }) =>
      h(
        "h1",
        {},
        `${title} `,
        paused && h("b.badge", {}, "Paused"),
        " ",
        simulated && h("b.badge", {}, "Simulated people"),
      ),
  );

async function download(body, name) {
  const response = await sendRequest("export", body);
  const href = URL.createObjectURL(await response.blob());
  const file = response.headers.get("X-Simulated") === "true" ? `simulated-${name}` : name;
  h("a", { href, download: file }).click();
  if (response.headers.get("X-Note")) showMessage(response.headers.get("X-Note"));
}

export const createControls = () =>
  createComponent(
    (data) => ({ paused: data.paused, hasIds: data.participants.some((person) => person.recruiter_id) }),
    ({ paused, hasIds }) =>
      h(
        "div.actions",
        {},
        createActionButton(paused ? "Resume" : "Pause", () => sendCommand("pause", { paused: !paused })),
        createActionButton("Export", () => download({}, "export.zip")),
        hasIds &&
          createActionButton("Export recruiters' ids", () =>
            download({ recruiter_ids: true }, "recruiter_ids.csv"),
          ),
      ),
  );

export const createNotes = () =>
  createComponent(
    (data) => ({ notes: data.notes, next: !data.simulated && data.next_step }),
    ({ notes, next }) =>
      h(
        "div.stack",
        {},
        notes.map((note) => h("p.note", {}, renderInlineCode(note))),
        next && h("p", {}, h("b", {}, "Next: "), renderInlineCode(next)),
      ),
  );

function listLinks(data) {
  const suffixes = Object.entries(data.links);
  const participantLinks = suffixes.map(([name, suffix]) => ({
    name: capitalize(name),
    url: getPublicUrl(data) + suffix,
  }));
  const kiosks = suffixes.map(([name, suffix]) => ({
    name: name === "participants" ? "Kiosk" : `Kiosk, ${name}`,
    url: `${baseUrl}${suffix}?kiosk`,
  }));
  return data.has_kiosk ? [...participantLinks, ...kiosks] : participantLinks;
}

const createLinkRow = ({ name, url }) =>
  h(
    "p.link",
    {},
    h("b", {}, name),
    h("code", {}, url),
    createCopyButton("Copy", url, { subject: `the ${name} link` }),
  );

export const createLinks = () =>
  createComponent(
    (data) => ({ rows: listLinks(data), hasKiosk: data.has_kiosk }),
    ({ rows, hasKiosk }) =>
      createSection(
        "Links",
        rows.map(createLinkRow),
        createHint(
          hasKiosk
            ? "The kiosk link is for one computer that people use in turn."
            : "Give each link to its own posting at the recruiter.",
        ),
      ),
  );

async function closeOrReopen({ task, closed }) {
  if (closed || confirm(`Take no more people for ${task}, and go on with what there is?`))
    await sendCommand("close", { task, closed: !closed });
}

function describeTaskState(task) {
  if (task.people_needed) return task.is_open ? "open" : "not open yet";
  return task.responses < task.target ? "closed" : "complete";
}

function createTaskCard(task) {
  const needs = formatCount(task.people_needed, "more person", "more people");
  const activeText = task.people_at_work
    ? ` That includes ${formatNumber(task.people_at_work)} at work now.`
    : "";
  const canClose = task.people_needed > 0 && task.responses > 0;
  const canReopen = task.closed && task.responses < task.target;
  return createSection(
    [capitalize(task.task), h("small", {}, ` ${describeTaskState(task)}`)],
    h("p.count", {}, h("b", {}, formatNumber(task.responses)), ` of ${formatNumber(task.target)} responses`),
    h("div.track", {}, h("div", { style: { width: formatPercent(task.responses, task.target || 1) } })),
    task.people_needed > 0 &&
      h("p", {}, `Needs ${needs}, about ${formatNumber(task.minutes_each)} min each.${activeText}`),
    task.hourly_pay > 0 &&
      h("p", {}, `Pay: ${formatMoney(task.hourly_pay, task.currency)} an hour, at the median time.`),
    h(
      "div.actions",
      {},
      createActionButton(`Preview ${task.task}`, () => openPreview(task.task)),
      !task.simulated &&
        (canClose || canReopen) &&
        createActionButton(`${canReopen ? "Reopen" : "Close"} ${task.task}`, () => closeOrReopen(task)),
    ),
  );
}

function createPeopleCard({ people, dropoutCount, endedCount, bonuses, currency }) {
  const { complete = 0, ...others } = people;
  const dropoutPercent = formatNumber((100 * dropoutCount) / endedCount);
  const counts = Object.entries(others).map(([status, n]) => `${formatNumber(n)} ${formatLabel(status)}`);
  return createSection(
    "People",
    h("p.count", {}, h("b", {}, formatNumber(complete)), " complete"),
    counts.length > 0 && h("p", {}, counts.join(", ")),
    endedCount > 0 &&
      h("p", {}, `Drop-out after consent: ${dropoutCount} of ${endedCount} (${dropoutPercent}%).`),
    Number(bonuses) > 0 && h("p", {}, `Bonuses due: ${formatMoney(bonuses, currency)}.`),
    h(
      "div.actions",
      {},
      createActionButton("See the list", () => document.querySelector("#participants").scrollIntoView()),
    ),
  );
}

export function createSummary() {
  const element = h("div.summary");
  function update({ tasks, people, participants, bonuses_due: bonuses, currency, simulated }) {
    const dropoutCount = participants.filter((person) => person.dropped_out === 1).length;
    const endedCount = participants.filter((person) => person.dropped_out !== null).length;
    const totals = { people, dropoutCount, endedCount, bonuses, currency };
    const cards = [...tasks.map((task) => ({ ...task, simulated })), totals];
    syncChildren(
      element,
      cards,
      (card) => card.task ?? "people",
      (card) => (card.task ? createTaskCard : createPeopleCard)(card),
    );
  }
  return { element, update };
}

function createCoverageRow({ task, ordering, quota, counts }, images) {
  const full = `${counts.filter((n) => n >= quota).length} of ${counts.length} images full`;
  const cells = counts.map((n, i) =>
    h(n >= quota ? "i.full" : "i", {
      title: `${images[i]}: ${n} of ${quota}`,
      style: { "--level": formatPercent(n, quota) },
    }),
  );
  return [
    h("h3", {}, capitalize(task), ordering && `: ${ordering}`, h("small", {}, ` ${full}`)),
    h("div.cells", { role: "img", "aria-label": full }, cells),
  ];
}

export const createCoverage = () =>
  createComponent(
    (data) => ({ rows: data.coverage, images: data.images }),
    ({ rows, images }) =>
      createSection(
        "Coverage",
        createHint(
          "Each square is an image. It fills as people finish, and turns green when it has its quota.",
        ),
        rows.map((row) => createCoverageRow(row, images)),
      ),
  );
