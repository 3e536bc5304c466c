// Select: choose the segments that help to identify the label, most important first.

import { createButton, setChildren, h, formatPercent } from "./dom.js";
import { createBoard, createHeading } from "./pages.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export default async function createSelectScreen(app, initialView) {
  const [image, shapes] = await Promise.all([
    app.connection.fetchImage(initialView.position, "whole"),
    app.connection.request(`picture/${initialView.position}/outlines/0`),
  ]);
  const { naturalWidth: width, naturalHeight: height } = image;
  const picks = [...initialView.picks];
  let gold = [];
  let pressed = -1;

  const rowHeight = Math.sqrt((width * height) / shapes.length);
  const getRow = (i) => Math.floor(shapes[i].y / rowHeight);
  const readingOrder = [...shapes.keys()].sort((a, b) => getRow(a) - getRow(b) || shapes[a].x - shapes[b].x);
  const createOutline = (className, i) => h(`path.${className}`, { d: shapes[i].path });
  const pieces = shapes.map((_, i) => createOutline("piece", i));
  const marks = h("g");
  const cursor = h("path.cursor");
  const numbers = h("div.numbers", { "aria-hidden": "true" });
  const undo = createButton(app.getText("undo"), undoLast);
  const savesGold = initialView.marking && initialView.position + 1 === initialView.total;
  const submit = () => picks.length && app.submitAction("submit");
  const done = createButton(savesGold ? "Save gold" : app.getText("done"), submit, ".primary");
  const controls = h("div.controls");

  function undoLast() {
    toggle(picks.at(-1) ?? -1, "undo");
  }

  function toggle(segment, target = segment) {
    const index = picks.indexOf(segment);
    if (segment < 0 || !app.submitOptimistically(index < 0 ? "pick" : "unpick", segment, target)) return;
    if (index < 0) picks.push(segment);
    else picks.splice(index, 1);
    renderPicks(segment);
  }

  function renderPicks(newest) {
    pieces.forEach((piece, i) => {
      const rank = picks.indexOf(i) + 1;
      piece.setAttribute("aria-checked", rank > 0);
      piece.setAttribute(
        "aria-label",
        app.getText(rank ? "piece_chosen" : "piece", { n: readingOrder.indexOf(i) + 1, rank }),
      );
    });
    setChildren(
      marks,
      picks.map((i) => createOutline("picked", i)),
      gold.map((i) => [createOutline("under", i), createOutline("gold", i)]),
    );
    const getPosition = (i) => ({
      left: formatPercent(shapes[i].x, width),
      top: formatPercent(shapes[i].y, height),
    });
    setChildren(
      numbers,
      picks.map((i, index) => h(i === newest ? "b.pop" : "b", { style: getPosition(i) }, index + 1)),
    );
    for (const control of [undo, done]) control.setAttribute("aria-disabled", !picks.length);
  }

  /** Left and right follow reading order, which reaches every piece; up and down take the nearest. */
  function findNeighbour(from, [dx, dy]) {
    if (dx) return readingOrder.at((readingOrder.indexOf(from) + dx) % readingOrder.length);
    const getDistance = (i) =>
      2 * Math.abs(shapes[i].x - shapes[from].x) + Math.abs(shapes[i].y - shapes[from].y);
    return (
      readingOrder
        .filter((i) => (getRow(i) - getRow(from)) * dy > 0)
        .sort((a, b) => getDistance(a) - getDistance(b))[0] ?? from
    );
  }

  function handleKeyDown(event) {
    const from = pieces.indexOf(event.target);
    if (event.key in ARROWS) pieces[findNeighbour(from, ARROWS[event.key])].focus();
    else if (event.key === " " || event.key === "Enter") event.repeat || toggle(from);
    else if (event.key === "Backspace") undoLast();
    else return;
    event.preventDefault();
  }

  pieces.forEach((piece, i) => {
    piece.setAttribute("role", "checkbox");
    piece.setAttribute("tabindex", i === readingOrder[0] ? 0 : -1);
    piece.addEventListener("focus", () => {
      pieces.forEach((other) => other.setAttribute("tabindex", other === piece ? 0 : -1));
      cursor.setAttribute("d", shapes[i].path);
    });
  });
  const svg = h(
    "svg",
    {
      viewBox: `0 0 ${width} ${height}`,
      role: "group",
      "aria-label": app.getText("picture"),
      // Mobile browsers retarget a click to a nearby element, so use the piece at the pointer's position.
      onpointerdown: (event) =>
        (pressed = pieces.indexOf(document.elementFromPoint(event.clientX, event.clientY))),
      onclick: (event) => (toggle(pressed < 0 ? pieces.indexOf(event.target) : pressed), (pressed = -1)),
      onkeydown: handleKeyDown,
    },
    h("path.shade", { d: shapes.map((shape) => shape.path).join("") }),
    readingOrder.map((i) => pieces[i]),
    marks,
    cursor,
  );

  function update(view) {
    gold = view.gold ?? [];
    renderPicks();
    if (view.phase === "select") {
      const hints = [
        h("p.hint", {}, app.getText("select_hint")),
        h("p.hint.keys", {}, app.getText("select_keys")),
      ];
      return setChildren(controls, h("div.actions", {}, done, undo), hints);
    }
    const verdict = view.passed === null ? "practice" : view.passed ? "passed" : "failed";
    const next = h(
      "button.primary",
      { "data-first": true, onclick: () => app.submitAction("next") },
      app.getText("next"),
    );
    const message = h(
      `p.verdict.${verdict === "failed" ? "bad" : "good"}`,
      { role: "alert" },
      app.getText(`feedback_${verdict}`),
    );
    return setChildren(controls, message, h("div.actions", {}, next));
  }

  const question = createHeading(h("small", {}, app.getText("select_question")), " ", initialView.label);
  return {
    element: h("section.trial", {}, question, createBoard(width, height, image, svg, numbers), controls),
    update,
  };
}
