const part = (name) => document.getElementById(`gallery-${name}`);
const { green, wash, cards } = JSON.parse(part("data").textContent);
const FIRST = 8;
const MORE = 24;
const PRINTED = 48;
let shown = FIRST;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** A layer over the photo in which each segment has the RGBA colour that `colour` gives it. */
function layer(card, colour) {
  const [height, width] = card.size;
  const pixels = new ImageData(width, height);
  const runs = atob(card.runs);
  for (let i = 0, at = 0; i < runs.length; i += 2) {
    const rgba = colour(runs.charCodeAt(i));
    for (let left = runs.charCodeAt(i + 1); left > 0; left--) pixels.data.set(rgba, 4 * at++);
  }
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

function paint(canvas, photo, card, tile, view) {
  const context = canvas.getContext("2d");
  const cover = (style, blend) => {
    Object.assign(context, { fillStyle: style, globalCompositeOperation: blend });
    context.fillRect(0, 0, canvas.width, canvas.height);
  };
  context.drawImage(photo, 0, 0);
  if (view === "heat") {
    cover("grey", "saturation");
    cover(`rgb(255 255 255 / ${wash})`, "source-over");
    context.drawImage(layer(card, (segment) => [...green, tile.heat[segment]]), 0, 0);
  } else {
    context.drawImage(layer(card, (segment) => [...card.fill, tile.top.includes(segment) ? 0 : 255]), 0, 0);
  }
}

function cardElement(card) {
  const [height, width] = card.size;
  const view = part("view").value;
  const photo = element("img", { src: card.photo, alt: card.label });
  const tiles = card.tiles.map((tile) => {
    const canvas = element("canvas", { width, height, role: "img", ariaLabel: `What counts for ${tile.name}` });
    photo.addEventListener("load", () => paint(canvas, photo, card, tile, view));
    const caption = element("figcaption", {}, element("b", {}, tile.name), element("br"), tile.note);
    return element("figure", {}, canvas, caption);
  });
  const aside = card.id + (card.leftOut ? ", misclassified and left out of the means" : "");
  return element(
    "article",
    { className: "card" },
    element("h3", {}, `${card.label} `, element("small", {}, aside)),
    element("div", { className: "tiles" }, element("figure", {}, photo), ...tiles),
  );
}

/** Cards beyond those shown are drawn too, since the browser prints without waiting for photos to load. */
function show(count) {
  const matching = cards.filter((card) => [card.label, ""].includes(part("class").value));
  const drawn = part("cards").children;
  shown = Math.min(count, matching.length);
  part("cards").append(...matching.slice(drawn.length, Math.max(shown, PRINTED)).map(cardElement));
  [...drawn].forEach((card, i) => card.classList.toggle("print-only", i >= shown));
  part("count").textContent = `${shown} of ${matching.length} images`;
  part("more").hidden = shown >= matching.length;
  const choices = ["class", "view"].map((menu) => part(menu).selectedOptions[0].text).join("; ");
  part("printed").textContent = `Printed: ${drawn.length} of ${matching.length} images (${choices}).`;
}

function redraw(count) {
  part("cards").replaceChildren();
  show(count);
}

part("class").addEventListener("change", () => redraw(FIRST));
part("view").addEventListener("change", () => redraw(shown));
part("more").addEventListener("click", () => show(shown + MORE));
redraw(FIRST);
