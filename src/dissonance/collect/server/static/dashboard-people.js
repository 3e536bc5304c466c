// The list of participants, in order of arrival so that a new row moves no other, and SONA's failures.

import { h } from "./dom.js";
import { sendCommand, getPublicUrl } from "./dashboard-server.js";
import {
  createActionButton,
  createCopyButton,
  formatCount,
  createHint,
  createComponent,
  createSection,
  syncChildren,
  showMessage,
  formatLabel,
} from "./dashboard-parts.js";

const EXCLUDED_STATUSES = ["excluded", "returned", "rejected", "failed_checks", "withdrawal_requested"];
const HEADINGS = ["Participant", "Arrived", "Status", "Task", "Flags", ""];

const formatName = (person) =>
  person.recruiter_id ? `${person.recruiter_id} (${person.participant})` : person.participant;

function formatArrival(person) {
  const time = new Date(person.arrived);
  const day = time.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return time.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit", second: "2-digit" });
}

async function setExcluded(person, excluded) {
  const question = `${formatName(person)} withdrew. Have they told you that this was someone else's doing?`;
  if (!excluded && person.status === "withdrawal_requested" && !confirm(question)) return;
  const reply = await sendCommand("exclude", { participant: person.participant, excluded });
  const remains = reply.left_in_ordering ? " Their clicks remain in the frozen human ordering." : "";
  const message = `${excluded ? "Excluded" : "Included"} ${formatName(person)}, who arrived at ${formatArrival(person)}.`;
  showMessage(message + remains, () => setExcluded(person, !excluded));
}

function createRow(person) {
  const excluded = EXCLUDED_STATUSES.includes(person.status);
  const options = { kind: ".quiet", subject: formatName(person) };
  const copied = `Copied the link to the run of ${formatName(person)}. Send it to them alone.`;
  const progress = [
    person.trials > 0 && `${person.trials_done} of ${person.trials} trials`,
    person.minutes !== null && `${person.minutes.toFixed(1)} min`,
  ];
  return h(
    excluded ? "li.person.left-out" : "li.person",
    {},
    h(
      "span.who",
      {},
      h("code", {}, person.participant),
      person.recruiter_id && h("small", {}, person.recruiter_id),
    ),
    h("time", { datetime: person.arrived }, formatArrival(person)),
    h("span", {}, formatLabel(person.status), person.credit && h("small", {}, `credit: ${person.credit}`)),
    h(
      "span",
      {},
      [person.task, person.condition].filter(Boolean).join(", "),
      h("small", {}, progress.filter(Boolean).join(", ")),
    ),
    h("span.flags", {}, person.flags),
    h(
      "span.row-actions",
      {},
      createActionButton(excluded ? "Include" : "Exclude", () => setExcluded(person, !excluded), options),
      createCopyButton("Copy link", person.link, { ...options, copied }),
    ),
  );
}

export function createParticipantList() {
  let people = new Map();
  const list = h("ul.rows", { "aria-label": "Participants" });
  const search = h("input", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Id or status",
    oninput: resetFilter,
  });
  const flagged = h("input", { type: "checkbox", onchange: resetFilter });
  const emptyMessage = h("p", {}, "Nobody.");

  // A row that has matched stays until the filter changes, so that no other row takes its position.
  const matchedIds = new Set();

  function resetFilter() {
    matchedIds.clear();
    applyFilter();
  }

  function applyFilter() {
    const query = search.value.trim().toLowerCase();
    for (const item of list.children) {
      const person = people.get(item.dataset.key);
      const matches = `${formatName(person)} ${formatLabel(person.status)}`.toLowerCase().includes(query);
      if (matches && (!flagged.checked || person.flags)) matchedIds.add(person.participant);
      item.hidden = !matchedIds.has(person.participant);
    }
    emptyMessage.hidden = list.querySelector("li:not([hidden])") !== null;
  }

  function update(data) {
    const described = data.participants.map((person) => {
      const flags = data.flags
        .filter((flag) => person[flag])
        .map((flag) => `${formatLabel(flag)} ×${person[flag]}`);
      return { ...person, flags: flags.join(", "), link: `${getPublicUrl(data)}#${person.token}` };
    });
    people = new Map(described.map((person) => [person.participant, person]));
    syncChildren(list, described, (person) => person.participant, createRow);
    applyFilter();
  }

  const element = createSection(
    "Participants",
    createHint(
      "The newest are last. Exclude leaves someone out of the results, and gives their slots to others.",
    ),
    h("div.actions", {}, search, h("label", {}, flagged, " Flagged only")),
    h(
      "div.person.headings",
      { "aria-hidden": "true" },
      HEADINGS.map((text) => h("span", {}, text)),
    ),
    list,
    emptyMessage,
  );
  element.id = "participants";
  return { element, update };
}

async function retryCredit() {
  const { people } = await sendCommand("retry_credit", {});
  showMessage(`Asking SONA again for ${formatCount(people, "person", "people")}.`);
}

const createFailureRow = ({ survey_code: code, participant, reason, retrying }) =>
  h(
    "p",
    {},
    h("b", {}, `Survey code ${code}`),
    ` (${participant}): ${reason} `,
    retrying && h("small", {}, "Still trying."),
  );

export const createCreditFailures = () =>
  createComponent(
    (data) => data.credit_failures.length > 0 && data.credit_failures,
    (failures) =>
      createSection(
        "Credit that SONA has not granted",
        createHint(
          "Fix the cause and ask again, or grant the credit in SONA. A new credit_url needs a restart first.",
        ),
        failures.map(createFailureRow),
        h("div.actions", {}, createActionButton("Ask SONA again", retryCredit)),
      ),
  );
