// Reveal: name the picture from as few segments as possible. Hidden pixels never reach this page.

import { createButton, setChildren, h, formatPercent } from "./dom.js";
import { createBoard, createChoices, createHeading } from "./pages.js";

const createRange = (from, to) => Array.from({ length: to - from }, (_, i) => from + i);

export default async function createRevealScreen(app, initialView) {
  const fetchPieces = (from, to) =>
    Promise.all(
      createRange(from, to).map((i) => app.connection.fetchImage(initialView.position, "piece", i)),
    );
  const pieces = await fetchPieces(0, initialView.shown);
  const [, , width, height] = pieces[0].frame;
  const canvas = h("canvas", { width, height, role: "img", "aria-label": app.getText("picture") });
  const context = canvas.getContext("2d");
  const colour = app.settings.fill;
  context.fillStyle = Array.isArray(colour) ? `rgb(${colour})` : colour;
  context.fillRect(0, 0, width, height);

  const glow = h("div.glow");
  const question = createHeading();
  const meter = h("div.meter");
  const controls = h("div.controls");
  // Above the field, where a phone's keyboard does not cover it.
  const reply = h("p.message", { role: "status" });
  const wrongGuesses = h("p.message");
  const guessesLeft = h("span.hint");
  const more = createButton("", () => app.submitAction("more"));
  // It never takes the position of `more`, where an extra click would give up.
  const giveUp = createButton("", () => app.submitAction(view.whole ? "give_up" : "skip"), ".quiet");
  const input = h("input", {
    "aria-label": app.getText("your_guess"),
    placeholder: app.getText("your_guess"),
    maxlength: 100,
    autocomplete: "off",
    autocapitalize: "none",
    autocorrect: "off",
    spellcheck: "false",
    // On a phone, focus would cover the picture with a keyboard before there is anything to type.
    "data-first": matchMedia("(pointer: fine)").matches,
    onkeydown: (event) =>
      event.key === "ArrowDown" && !event.repeat && !view.whole && app.submitAction("more"),
  });
  const guess = h("button.primary", {}, app.getText("guess"));
  const form = h("form.guess", { onsubmit: handleSubmit }, input, guess);
  const queuedGuesses = [];
  let view = { shown: 0 };

  function handleSubmit(event) {
    event.preventDefault();
    const text = input.value.replace(/[\s\p{Cc}\p{Cs}]+/gu, " ").trim();
    if (!text || !view.guesses_left) return;
    input.value = "";
    queuedGuesses.push(text);
    sendQueuedGuess();
  }

  /** One at a time, since each reply decides whether another is allowed. */
  function sendQueuedGuess() {
    if (app.busy || view.phase !== "reveal" || !queuedGuesses.length) return;
    if (view.guesses_left) return app.submitAction("guess", queuedGuesses.shift());
    // A guess over the limit returns to the field, selected so that typing replaces it.
    input.value = queuedGuesses.splice(0)[0];
    input.setSelectionRange(0, input.value.length);
  }

  async function drawPieces(next) {
    pieces.push(...(await fetchPieces(pieces.length, next.shown)));
    for (const piece of pieces.slice(view.shown)) context.drawImage(piece, piece.frame[0], piece.frame[1]);
    if ((next.whole || next.right) && !view.whole) {
      context.drawImage(await app.connection.fetchImage(initialView.position, "whole"), 0, 0);
      setChildren(glow);
    } else if (next.shown > view.shown) {
      const newest = pieces.at(-1);
      const [left, top] = newest.frame;
      Object.assign(newest.style, {
        left: formatPercent(left, width),
        top: formatPercent(top, height),
        width: formatPercent(newest.naturalWidth, width),
      });
      setChildren(glow, newest);
    }
  }

  function renderGuessPhase(previous) {
    if (previous.phase !== "reveal") {
      question.textContent = app.getText("reveal_question");
      const answer =
        view.options &&
        createChoices(
          view.options.map((name) => [name, name]),
          (name) => app.submitAction("guess", name),
        );
      const actions = h("div.actions", {}, more, !answer && guessesLeft);
      const keys = h("p.hint.keys", {}, app.getText("reveal_keys"));
      const parts = answer ? [actions, answer, giveUp] : [reply, form, actions, wrongGuesses, giveUp, keys];
      setChildren(controls, meter, parts);
      more.toggleAttribute("data-first", Boolean(answer) && !view.whole);
    }
    const indicators = createRange(0, view.uncover).map((i) => h(i < view.shown ? "i.lit" : "i"));
    const count = view.whole ? app.getText("whole_shown") : app.getText("pieces_shown", { n: view.shown });
    setChildren(meter, h("span", {}, count), h("div", { "aria-hidden": "true" }, indicators));
    more.textContent = app.getText(view.shown < view.uncover ? "show_more" : "show_whole");
    more.disabled = view.whole;
    giveUp.textContent = app.getText(view.whole ? "give_up" : "skip");
    more.classList.toggle("primary", Boolean(view.options) || !view.guesses_left);
    guessesLeft.textContent = app.getText("guesses_left", { n: view.guesses_left });
    input.readOnly = guess.disabled = !view.guesses_left;
    // A button must not keep the focus: a space in the next guess would press it.
    const changed = view.shown !== previous.shown || view.whole !== previous.whole;
    const leaveButtons = view.options ? view.whole : changed || !view.guesses_left;
    if (input.isConnected && input.hasAttribute("data-first")) input.focus({ preventScroll: true });
    else if (leaveButtons) question.focus({ preventScroll: true });
    const [verdict, text] = view.reply ?? [];
    const previousGuesses = view.wrong.filter((wrong) => wrong !== text).reverse();
    setChildren(reply, verdict && h(`b.${verdict}`, {}, app.getText(`${verdict}_guess`, { guess: text })));
    setChildren(
      wrongGuesses,
      previousGuesses.map((wrong) => h("s", {}, wrong)),
    );
    if (verdict && !view.options) reply.scrollIntoView({ block: "nearest" });
  }

  async function update(next) {
    await drawPieces(next);
    const previous = view;
    view = next;
    if (view.phase === "reveal") return renderGuessPhase(previous);
    if (view.phase === "present") {
      question.textContent = app.getText("present_question", { label: view.label });
      const answers = ["yes", "no", "unsure"].map((value) => [app.getText(`present_${value}`), value]);
      return setChildren(
        controls,
        createChoices(answers, (value) => app.submitAction("present", value)),
      );
    }
    const ratings = app.settings.text.ratings.map((label, i) => [label, i + 1]);
    const scale = createChoices(ratings, (value) => app.submitAction("rate", value), ".scale");
    const tick = h("span.tick", { "aria-hidden": "true" });
    setChildren(question, view.right && h("small.right", {}, tick, app.getText("right")), " ", view.label);
    const score = h(
      "p.score",
      {},
      h("span", {}, app.getText("points", { n: view.points })),
      !view.practice && h("b", {}, app.getText("score", { n: view.score.points })),
    );
    return setChildren(controls, score, h("h2", {}, app.getText("rating_question")), scale);
  }

  return {
    element: h("section.trial.reveal", {}, question, createBoard(width, height, canvas, glow), controls),
    update,
    onIdle: sendQueuedGuess,
  };
}
