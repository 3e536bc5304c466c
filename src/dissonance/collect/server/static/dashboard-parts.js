// The dashboard's shared components, and re-rendering that preserves the scroll position.

import { createButton, setChildren, h } from "./dom.js";

export const capitalize = (name) => name[0].toUpperCase() + name.slice(1);
export const formatLabel = (name) => name.replaceAll("_", " ");
export const formatNumber = (n) => Math.round(n).toLocaleString("en");
export const formatCount = (n, singular, plural) => `${formatNumber(n)} ${n === 1 ? singular : plural}`;
export const formatMoney = (amount, currency) =>
  Number(amount).toLocaleString("en", { style: "currency", currency });
export const createSection = (title, ...content) => h("section.card", {}, h("h2", {}, title), ...content);
export const createHint = (...text) => h("p.hint", {}, ...text);

/** Text in which `backticks` mark code. */
export const renderInlineCode = (text) =>
  text.split("`").map((part, i) => (i % 2 ? h("code", {}, part) : part));

const REPEAT_CLICK_MS = 2500;
const REPEAT_CLICK_PX = 12;
let lastClick = { time: -Infinity };

/** Whether a click repeats the previous one, whatever button has come under the pointer since. */
function isRepeatedClick({ detail, pageX: x, pageY: y }) {
  if (detail === 0) return false; // From the keyboard.
  const time = performance.now();
  const isNear = Math.hypot(x - lastClick.x, y - lastClick.y) < REPEAT_CLICK_PX;
  if (detail > 1 || (isNear && time - lastClick.time < REPEAT_CLICK_MS)) return true;
  lastClick = { x, y, time };
  return false;
}

/** A button that acts once on a repeated click. `subject` names, for screen readers, what it acts on. */
export function createActionButton(label, onAction, { kind = "", subject = "" } = {}) {
  async function handleClick(event) {
    if (isRepeatedClick(event)) return;
    try {
      await onAction();
    } catch (error) {
      lastClick = { time: -Infinity }; // The next click is a retry.
      showMessage(`${label} failed. ${error.message}`);
    }
  }
  const element = createButton(label, handleClick, kind);
  if (subject) element.setAttribute("aria-label", `${label} ${subject}`);
  return element;
}

/** Show `text` until the next message, with a button for `undo` if it is given. */
export function showMessage(text, undo) {
  const bar = document.querySelector("#message");
  setChildren(
    bar,
    h("span", {}, text),
    undo && createActionButton("Undo", undo),
    createActionButton("Dismiss", () => setChildren(bar)),
  );
}

export function createCopyButton(label, text, { kind, subject, copied = "Copied." }) {
  function copy() {
    // navigator.clipboard exists only under HTTPS, which a lab's network does not have.
    const focused = document.activeElement;
    const field = document.body.appendChild(h("textarea.offscreen", { readonly: true }, text));
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    focused.focus({ preventScroll: true });
    showMessage(isCopied ? copied : `Copy this by hand: ${text}`);
  }
  return createActionButton(label, copy, { kind, subject });
}

const renderedItems = new WeakMap();

/**
 * Keep one child of `parent` for each item. A child is replaced only when its item has changed, keeps
 * its index and the focus, and new ones go at the end.
 */
export function syncChildren(parent, items, getKey, render) {
  const staleChildren = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  for (const item of items) {
    const old = staleChildren.get(getKey(item));
    staleChildren.delete(getKey(item));
    if (old && renderedItems.get(old) === JSON.stringify(item)) continue;
    const child = render(item);
    child.dataset.key = getKey(item);
    renderedItems.set(child, JSON.stringify(item));
    if (old) {
      const focused = [...old.querySelectorAll("button")].indexOf(document.activeElement);
      old.replaceWith(child);
      child.querySelectorAll("button")[focused]?.focus({ preventScroll: true });
    } else parent.append(child);
  }
  staleChildren.forEach((child) => child.remove());
}

/** A part of the page that is drawn from `selectData(data)`, and hidden while that is false. */
export function createComponent(selectData, render) {
  const element = h("div");
  function update(data) {
    const selected = selectData(data);
    element.hidden = !selected;
    syncChildren(element, selected ? [selected] : [], () => "", render);
  }
  return { element, update };
}

/** Redraw, and then scroll so that the row under the pointer, or else the top visible one, has not moved. */
export function preserveScroll(redraw) {
  const getTop = (row) => row.getBoundingClientRect().top;
  const rows = [...document.querySelectorAll(".rows > :not([hidden])")];
  const visibleRows = rows.filter((row) => getTop(row) >= 0 && getTop(row) < innerHeight);
  const hovered = visibleRows.find((row) => row.matches(":hover"));
  const anchors = [hovered, ...(scrollY > 0 ? visibleRows : [])].filter(Boolean);
  const before = anchors.map((row) => ({ list: row.parentElement, key: row.dataset.key, top: getTop(row) }));
  redraw();
  for (const anchor of before) {
    const row = [...anchor.list.children].find((child) => child.dataset.key === anchor.key && !child.hidden);
    if (row) return scrollBy(0, getTop(row) - anchor.top);
  }
}
