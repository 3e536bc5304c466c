// The participant's page: render the server's view of the run.

import { Connection, RequestRejectedError, sleep } from "./connection.js";
import { setChildren } from "./dom.js";
import { createMarkingPage } from "./marking.js";
import {
  confirmWithdrawal,
  createConsentPage,
  createEndPage,
  createHeader,
  createInstructionsPage,
} from "./pages.js";
import { isWithdrawalInUrl, recordWithdrawal, sendStoredWithdrawals, sendWithdrawal } from "./withdrawal.js";

const DOUBLE_TAP_MS = 600; // A second tap within this time is ignored as a double tap.
const SETTLE_MS = 250; // Input stays blocked for this long after the screen changes.
const POLL_MS = 3000;
const screens = {}; // For each task, the default export of the module named after it.
const main = document.querySelector("main");

/** A trial's time. It runs only while the picture is decoded and the person can act. */
const clock = {
  elapsed: 0,
  startTime: null,
  read: () => clock.elapsed + (clock.startTime === null ? 0 : (performance.now() - clock.startTime) / 1000),
  set: (seconds) => Object.assign(clock, { elapsed: seconds, startTime: null }),
  start: () => (clock.startTime ??= performance.now()),
};

/** The footer's text keys: the network status, or else why an action was dropped. */
const status = { network: "", notice: "" };

function setStatus(changes) {
  Object.assign(status, changes);
  document.querySelector("#offline").textContent = app.settings?.text[status.network || status.notice] ?? "";
}

const connection = new Connection((network) => setStatus({ network }));
let currentView = {};
let screen = null;
let isRendering = true;
let inputBlockCount = 0;
let latestRenderId = 0;
let dialogAnswered = null; // Pending while the withdrawal dialog is open.
let lastActionTime = 0; // Loading the page counts: "Next person" was a tap too.
let lastTap = null; // The last tap's target, for DOUBLE_TAP_MS.

/** The interface that screens use. */
const app = {
  settings: null,
  /** Whether this browser is passed from one person to the next. */
  kiosk: new URLSearchParams(location.search).has("kiosk"),
  connection,
  getText: (key, values = {}) =>
    app.settings.text[key].replace(/\{(\w+)\}/g, (all, name) => values[name] ?? all),

  /** Send an action and render the reply. Input is blocked meanwhile. */
  async submitAction(type, value = "") {
    if (app.busy) return;
    lastActionTime = performance.now();
    await render(send(type, value));
  },

  /** Send an action that is already rendered. Returns false if input is blocked or the tap is a repeat. */
  submitOptimistically(type, value, target) {
    if (app.busy || lastTap?.target === target || clock.startTime === null) return false;
    clearTimeout(lastTap?.timer);
    lastTap = { target, timer: setTimeout(() => (lastTap = null), DOUBLE_TAP_MS) };
    const renderId = latestRenderId;
    const isCurrent = () => renderId === latestRenderId;
    send(type, value).then(
      (view) => view.stale && isCurrent() && render(view),
      (error) => isCurrent() && render(Promise.reject(error)),
    );
    return true;
  },

  /** The only action that is allowed while input is blocked. */
  offerWithdrawal(view) {
    focusFirst(); // A dialog returns the focus to where it was.
    dialogAnswered = confirmWithdrawal(app, view, DOUBLE_TAP_MS, (confirmed) =>
      confirmed ? withdraw() : blockInput(),
    );
  },

  get busy() {
    return isRendering || inputBlockCount > 0;
  },
};

function showBusy() {
  main.setAttribute("aria-busy", app.busy);
  if (!app.busy) screen?.onIdle?.();
}

/** Block input for DOUBLE_TAP_MS. */
async function blockInput() {
  inputBlockCount++;
  showBusy();
  await sleep(DOUBLE_TAP_MS);
  inputBlockCount--;
  showBusy();
}

/** The withdrawal bypasses the queue of actions, whose answers it would delete. */
async function withdraw() {
  lastActionTime = performance.now();
  recordWithdrawal(connection.token);
  connection.abortActions();
  setStatus({ notice: "" });
  const reply = sendWithdrawal(connection, connection.token);
  await Promise.allSettled([reply, render({ page: "withdrawing", marking: currentView.marking })]);
  await render(reply);
}

function focusFirst() {
  (main.querySelector("[data-first]") ?? main.querySelector("h1")).focus({ preventScroll: true });
}

const statePath = app.kiosk ? "state?kiosk" : "state";
const fetchState = async () => ({ ...(await connection.request(statePath)), needsRebuild: true });

function send(type, value) {
  setStatus({ notice: "" });
  return connection.send({ type, value, seconds: clock.read() });
}

/** The time on this trial goes into the tab's history entry, which a reload keeps. */
function saveElapsedTime() {
  if (clock.startTime !== null)
    history.replaceState({ position: currentView.position, seconds: clock.read() }, "");
}

function loadElapsedTime(view) {
  const saved = history.state && history.state.position === view.position ? history.state.seconds : 0;
  return Math.max(saved, view.seconds ?? 0);
}

async function loadSettings() {
  app.settings = await connection.request("settings");
  document.title = app.getText("title");
  document.documentElement.lang = app.getText("language");
}

/** Browsers cache a failed import, so each attempt has a different URL. */
async function loadScreen(task) {
  for (let attempt = 0; !screens[task]; attempt++) {
    await sleep(Math.min(300 * attempt, 3000));
    screens[task] = (await import(`./${task}.js${attempt ? `?${attempt}` : ""}`).catch(() => ({}))).default;
  }
}

function buildScreen(view) {
  if (view.marking && view.phase !== "select") return createMarkingPage(app, view);
  if (view.page === "consent") return createConsentPage(app, view);
  if (view.page !== "active") return createEndPage(app, view);
  return (view.phase === "instructions" ? createInstructionsPage : screens[view.task])(app, view);
}

async function render(pendingView) {
  const renderId = ++latestRenderId;
  // Nothing changes behind the dialog, so a click that is meant for it cannot reach a newer screen.
  const isSuperseded = async () => (await dialogAnswered, renderId !== latestRenderId);
  isRendering = true;
  showBusy();
  saveElapsedTime();
  clock.set(clock.read()); // Stopping it blocks clicks on the outgoing image.
  try {
    const view = await pendingView;
    if (view.wording && view.wording !== app.settings.wording) await loadSettings();
    if (await isSuperseded()) return;
    connection.step = view.step;
    if (view.stale) setStatus({ notice: view.page === "consent" ? "consent_changed" : "behind" });
    const needsRebuild = view.stale || view.needsRebuild;
    const hasMoved =
      needsRebuild || ["page", "position", "phase"].some((key) => view[key] !== currentView[key]);
    if (needsRebuild || view.position !== currentView.position || !screen?.update) {
      const built = await buildScreen(view);
      if (await isSuperseded()) return;
      screen = built;
      setChildren(document.querySelector("header"), createHeader(app, view));
      setChildren(main, screen.element);
      scrollTo(0, 0);
      clock.set(loadElapsedTime(view));
    }
    currentView = view;
    await screen.update?.(view);
    if (await isSuperseded()) return;
    if (hasMoved) focusFirst();
    if (view.page === "active" && view.phase === view.task) clock.start();
    await sleep(Math.max(hasMoved ? SETTLE_MS : 0, lastActionTime + DOUBLE_TAP_MS - performance.now()));
    if (renderId !== latestRenderId) return;
    isRendering = false;
    showBusy();
  } catch (error) {
    if (!(error instanceof RequestRejectedError)) throw error;
    if (!error.page) await sleep(SETTLE_MS);
    if (renderId !== latestRenderId) return;
    if (!error.page) setStatus({ notice: "behind" });
    await render(error.page ? { page: error.page, needsRebuild: true } : fetchState());
  }
}

/** Poll for changes that no action causes: SONA's credit, and whether a kiosk's run is excluded or erased. */
async function pollState() {
  for (;;) {
    await sleep(POLL_MS);
    const creditStatus = currentView.credit_status ?? "waiting";
    const watchesCredit = currentView.credit && creditStatus !== "granted";
    const watchesKiosk = app.kiosk && ["consent", "active", "excluded"].includes(currentView.page);
    if (!watchesCredit && !watchesKiosk) continue;
    const renderId = latestRenderId;
    const view = await fetchState().catch((error) => ({ page: error.page }));
    const isExcluded = ["excluded", "bad_link"].includes(view.page);
    if (renderId !== latestRenderId) continue;
    if (watchesKiosk && isExcluded !== (currentView.page === "excluded")) {
      document.querySelector("dialog[open]")?.close(); // The next person must not be able to confirm it.
      await render(isExcluded ? { page: "excluded", needsRebuild: true } : view);
    } else if (view.credit && view.credit_status !== creditStatus) await render(view);
  }
}

function cancelEvent(event) {
  event.preventDefault();
  event.stopPropagation();
}

/** The run's token is the URL's fragment, so there is no cookie, and no proxy can log it. */
async function authenticate() {
  if (!/^#[\w-]+\.\w+$/.test(location.hash)) {
    const query = Object.fromEntries(new URLSearchParams(location.search));
    const task = location.pathname.split("/").pop() || null;
    const { token } = await connection.request("join", { task, query });
    history.replaceState(null, "", `${location.pathname}${app.kiosk ? "?kiosk" : ""}#${token}`);
  }
  connection.token = location.hash.slice(1);
  return isWithdrawalInUrl(connection.token) ? sendWithdrawal(connection, connection.token) : fetchState();
}

addEventListener("hashchange", () => location.reload());
addEventListener("beforeunload", (event) => {
  saveElapsedTime();
  if (
    currentView.page === "withdrawing" ||
    (connection.hasUnsavedActions && currentView.page !== "withdrawn")
  )
    event.preventDefault();
});
setInterval(saveElapsedTime, 1000);
// Links, too, ignore a tap that was meant for the screen before. A form queues its input instead.
main.addEventListener("click", (event) => app.busy && !event.target.form && cancelEvent(event), true);
addEventListener("paste", () => connection.addSignal("pasted"));
addEventListener("click", (event) => event.isTrusted || connection.addSignal("automation"), true);
document.addEventListener("visibilitychange", () => {
  if (document.hidden && clock.startTime !== null) connection.addSignal("left_tab");
});
addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault();
  const typing = event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey;
  if (!typing && !event.repeat && !document.querySelector("dialog[open]")) {
    main
      .querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`)
      ?.dispatchEvent(new Event("shortcut"));
  }
});
if (navigator.webdriver) connection.addSignal("automation");

await Promise.all([loadSettings(), sendStoredWithdrawals(connection)]);
await Promise.all(app.settings.tasks.map(loadScreen));
await render(authenticate());
pollState();
