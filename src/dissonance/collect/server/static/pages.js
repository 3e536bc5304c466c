// The pages around the trials, and parts that the tasks share.

import { createButton, h, createParagraphs, formatPercent } from "./dom.js";

const RETRY_PAGES = ["not_open", "reserved", "busy"];
const CREDIT_TEXT_KEYS = { granted: "credit_granted", refused: "credit_refused" };

export const createHeading = (...text) => h("h1", { tabindex: -1 }, ...text);

/** A button for each [label, value]. The first nine have their number key as a shortcut. */
export function createChoices(options, choose, className = "") {
  return h(
    `div.choices${className}`,
    {},
    options.map(([label, value], i) => {
      const key = i < 9 && String(i + 1);
      const onSelect = () => choose(value);
      const attributes = {
        type: "button",
        "aria-keyshortcuts": key,
        onclick: onSelect,
        onshortcut: onSelect,
      };
      return h("button", attributes, key && h("kbd", { "aria-hidden": "true" }, key), h("span", {}, label));
    }),
  );
}

/** A box in an image's proportions, as large as the screen allows. */
export const createBoard = (width, height, ...children) =>
  h("div.board", { style: { "--ratio": width / height } }, ...children);

export function createHeader(app, view) {
  const badges = [
    view.preview && (view.marking ? "Marking gold" : app.getText("preview")),
    view.practice && view.phase !== "instructions" && app.getText("practice"),
  ];
  const title = h(
    "div.title",
    {},
    h("span", {}, app.getText("title")),
    badges.map((badge) => badge && h("b.badge", {}, badge)),
  );
  if (view.page !== "active") return title;
  return [
    title,
    h("span.count", {}, app.getText("progress", { n: view.position + 1, total: view.total })),
    createButton(getWithdrawalLabel(app, view), () => app.offerWithdrawal(view), ".quiet"),
    h("div.track", {}, h("div", { style: { width: formatPercent(view.position, view.total) } })),
  ];
}

const getWithdrawalLabel = (app, view) => (view.marking ? "Stop" : app.getText("withdraw"));

/** Open the dialog, with its buttons disabled for `delayMs`. Resolves after `onAnswer(confirmed)` is called. */
export function confirmWithdrawal(app, view, delayMs, onAnswer) {
  const label = getWithdrawalLabel(app, view);
  const question = view.marking
    ? "Stop marking? The gold stays as it was."
    : app.getText("withdraw_question");
  const closeDialog = (confirmed) => (dialog.close(), onAnswer(confirmed));
  const cancel = createButton(app.getText("keep_going"), () => closeDialog(false), ".primary");
  const confirm = createButton(label, () => closeDialog(true));
  const dialog = h(
    "dialog",
    { "aria-label": label },
    h("p", {}, question),
    h("div.actions", {}, cancel, confirm),
  );
  cancel.disabled = confirm.disabled = true;
  document.body.appendChild(dialog).showModal();
  setTimeout(() => {
    cancel.disabled = confirm.disabled = false;
    cancel.focus();
  }, delayMs);
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.remove())));
}

export function createConsentPage(app, view) {
  const agree = createButton(app.getText("agree"), () => app.submitAction("agree", view.version), ".primary");
  const actions = h(
    "div.actions",
    {},
    agree,
    createButton(app.getText("decline"), () => app.submitAction("decline")),
  );
  return {
    element: h(
      "section.card",
      {},
      createHeading(app.getText("consent_heading")),
      createParagraphs(view.form),
      actions,
    ),
  };
}

const fetchedExamples = [];

/** A classify task's labelled examples, a row for each class. */
export async function createExamples(app, view) {
  for (const [i] of view.examples.entries()) {
    fetchedExamples[i] ??= await app.connection.fetchImage(view.position, "example", i);
    fetchedExamples[i].alt = app.getText("example", { label: view.examples[i] });
  }
  const rows = [...new Set(view.examples)].map((label) =>
    h(
      "figure",
      {},
      h("figcaption", {}, label),
      h(
        "div",
        {},
        fetchedExamples.filter((_, i) => view.examples[i] === label),
      ),
    ),
  );
  return h("div.examples", {}, rows);
}

export async function createInstructionsPage(app, view) {
  const { guesses, bonus } = app.settings;
  const rules = view.task === "reveal" && [
    h("p", {}, app.getText(view.options ? "reveal_rules_lab" : "reveal_rules", { n: guesses })),
    h("p", {}, app.getText("reveal_points")),
    bonus && h("p", {}, app.getText("reveal_bonus", { amount: bonus })),
  ];
  const element = h(
    "section.card",
    {},
    createHeading(app.getText("instructions_heading")),
    createParagraphs(app.getText(`${view.task}_instructions`)),
    rules,
    view.checks && h("p", {}, app.getText("select_checks")),
    view.examples && (await createExamples(app, view)),
    h(
      "p.hint",
      {},
      app.getText("length", { n: view.total - view.position }),
      " ",
      app.getText("keep_address"),
    ),
    h(
      "div.actions",
      {},
      createButton(app.getText("start"), () => app.submitAction("start"), ".primary"),
    ),
  );
  return { element };
}

/** The total score of a reveal run. */
function createSummary(app, { photos, named, points }) {
  const score = h("b", {}, app.getText("score", { n: points }));
  return h("p.summary", {}, score, app.getText("named", { n: named, total: photos }));
}

/** The code and the link that end a run; or, without them, a link to the recruiter. */
function createExit(app, view) {
  const { recruiter, recruiter_url: recruiterUrl } = app.settings;
  const createLink = (href, className) =>
    h(`a.button${className}`, { href }, app.getText("leave", { recruiter }));
  if (view.preview) return [h("p.hint", {}, app.getText("preview_ended"))];
  if (view.code || view.url) {
    return [
      view.credit && h("p", {}, app.getText(CREDIT_TEXT_KEYS[view.credit_status] ?? "credit")),
      view.code && h("p.code", {}, app.getText("code"), h("code", {}, view.code)),
      view.url && createLink(view.url, ".primary"),
    ];
  }
  if (app.kiosk) return [];
  if (RETRY_PAGES.includes(view.page)) {
    return (
      recruiterUrl && [
        h("p.hint", {}, app.getText("wait_or_give_back", { recruiter })),
        createLink(recruiterUrl, ""),
      ]
    );
  }
  const hasOtherRun = ["repeat", "ended"].includes(view.page);
  const returnHint = recruiterUrl && !hasOtherRun && ` ${app.getText("give_back", { recruiter })}`;
  return [h("p.hint", {}, app.getText("no_code"), returnHint), recruiterUrl && createLink(recruiterUrl, "")];
}

/** Whether a run that ended early is paid. */
function describePay(app, view) {
  if (view.preview) return null;
  if (view.earned || view.page === "screened_out") return h("p", {}, app.getText("earned"));
  return ["declined", "withdrawn"].includes(view.page) && h("p", {}, app.getText("unpaid"));
}

/** The end of a run, or the reason why there is none. */
export function createEndPage(app, view) {
  const canRetry = RETRY_PAGES.includes(view.page);
  const canLeave = view.page !== "withdrawing";
  const element = h(
    "section.card.ending",
    {},
    view.page === "complete" && h("div.tick", { "aria-hidden": "true" }),
    createHeading(app.getText(`${view.page}_heading`)),
    createParagraphs(app.getText(view.kept ? "withdrawn_kept" : view.page)),
    view.score?.photos > 0 && createSummary(app, view.score),
    describePay(app, view),
    canRetry && createButton(app.getText("try_again"), () => location.reload(), ".primary"),
    canLeave && createExit(app, view),
    // `replace` removes this run's token from the browser's history.
    app.kiosk &&
      canLeave &&
      !canRetry &&
      createButton(app.getText("next_person"), () => location.replace("?kiosk")),
  );
  return { element };
}
