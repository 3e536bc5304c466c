// The researcher's dashboard: sign in, lay out its sections, and keep them up to date.

import { setChildren, h } from "./dom.js";
import { createAcceptedGuesses, createGoldSection, createRejectedGuesses } from "./dashboard-answers.js";
import { createGlossary } from "./dashboard-glossary.js";
import { createActionButton, preserveScroll, showMessage } from "./dashboard-parts.js";
import { createCreditFailures, createParticipantList } from "./dashboard-people.js";
import {
  createControls,
  createCoverage,
  createHeading,
  createLinks,
  createNotes,
  createSummary,
} from "./dashboard-progress.js";
import { fetchJson, NetworkError, session } from "./dashboard-server.js";

const REFRESH_MS = 15_000;
const main = document.querySelector("main");
const dryRun = h("input", { type: "checkbox", onchange: refresh });
const staleWarning = document.querySelector("#stale");
const updated = h("p.hint");
let sections = null;
let latestRequestId = 0;

function createDryRunSwitch() {
  const element = h("label", {}, dryRun, " Show the dry run instead");
  return { element, update: (data) => (element.hidden = !data.simulated_people && !data.simulated) };
}

/** The list of participants grows, so it comes last. */
function createSections() {
  const top = [createHeading(), createControls(), createDryRunSwitch()];
  const rest = [
    createNotes(),
    createCreditFailures(),
    createSummary(),
    createLinks(),
    createCoverage(),
    createGoldSection(),
  ];
  rest.push(createRejectedGuesses(), createAcceptedGuesses());
  const people = createParticipantList();
  const getElements = (parts) => parts.map((part) => part.element);
  const signOut = createActionButton("Sign out", () => authenticate(""), { kind: ".quiet" });
  setChildren(
    main,
    h("header", {}, getElements(top), updated, signOut),
    getElements(rest),
    createGlossary(),
    people.element,
  );
  return [...top, ...rest, people];
}

async function refresh() {
  const request = ++latestRequestId;
  const simulated = dryRun.checked;
  const data = await fetchJson("overview", { simulated });
  if (request !== latestRequestId) return; // A newer request is pending.
  sections ??= createSections();
  preserveScroll(() => sections.forEach((section) => section.update({ ...data, simulated })));
  updated.textContent = `Updated at ${new Date().toLocaleTimeString()}`;
  setChildren(staleWarning);
}

/** The warning stays until a refresh succeeds. */
const warnStale = (error) => setChildren(staleWarning, `Not up to date. ${error.message}`);

/** After a 401, the sign-in form is visible, so there is no stale data to warn about. */
const tryRefresh = () =>
  refresh().catch((error) => (session.secret ? warnStale(error) : showMessage(error.message)));

function refreshIfVisible() {
  if (session.secret && !document.hidden) tryRefresh();
}

/** Forget the secret and the study's data, and ask for the secret. */
function showSignIn() {
  setSecret("");
  sections = null;
  latestRequestId++; // Discard any overview that is in flight.
  setChildren(staleWarning);
  const input = h("input", {
    type: "password",
    id: "secret",
    autocomplete: "current-password",
    required: true,
  });
  function onsubmit(event) {
    event.preventDefault();
    authenticate(input.value.trim());
  }
  const label = ["The study's secret, from the file ", h("code", {}, "secret"), " in its directory"];
  const form = [
    h("h1", {}, "Dashboard"),
    h("label", { for: "secret" }, label),
    input,
    h("button.primary", {}, "Open"),
  ];
  setChildren(main, h("form.card.sign-in", { onsubmit }, form));
  input.focus();
}

/** The secret is kept in the tab's history entry: it survives a reload, needs no storage and is not in the URL. */
function setSecret(secret) {
  session.secret = secret;
  history.replaceState({ secret }, "", location.pathname);
}

function authenticate(secret) {
  setSecret(secret);
  setChildren(document.querySelector("#message"));
  return secret ? tryRefresh() : showSignIn();
}

Object.assign(session, { onChange: tryRefresh, onUnauthorized: showSignIn });
setInterval(refreshIfVisible, REFRESH_MS);
document.addEventListener("visibilitychange", refreshIfVisible);
addEventListener("unhandledrejection", (event) => {
  if (!(event.reason instanceof NetworkError)) return showMessage(event.reason.message);
  event.preventDefault();
  warnStale(event.reason);
});
addEventListener("hashchange", () => location.hash && authenticate(location.hash.slice(1)));
authenticate(location.hash.slice(1) || history.state?.secret || "");
