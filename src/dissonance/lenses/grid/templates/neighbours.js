const { classes, images, items, maps } = JSON.parse(document.getElementById("neighbours-data").textContent);
const root = document.getElementById("neighbours");
const select = root.querySelector("select");
const isItem = new Set(items);
const INK = "#1d2330";
const FULL_VIEW = { x: 0.5, y: 0.5, radius: 0.53 };

const getClassName = (row) => classes[images[row][1]][0];
const getClassColour = (row) => classes[images[row][1]][1];

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function setThumbnail(image, row) {
  image.src = images[row][2];
  image.style.borderColor = getClassColour(row);
  return image;
}

function selectItem(index) {
  select.selectedIndex = (index + items.length) % items.length;
  showItem();
}

/** Draw the square of a map that `view` spans, with `outline` marked on it if given. */
function drawMap(canvas, coordinates, item, neighbours, view, outline) {
  const context = canvas.getContext("2d");
  const side = canvas.width;
  const scale = side / (2 * view.radius);
  const toCanvas = ([x, y]) => [side / 2 + (x - view.x) * scale, side / 2 - (y - view.y) * scale];
  const radius = Math.min(12, Math.max(4, 130 / Math.sqrt(coordinates.length)) * (outline ? 1 : 2.2));
  const traceCircle = (row, size) => {
    context.beginPath();
    context.arc(...toCanvas(coordinates[row]), size, 0, 2 * Math.PI);
  };
  context.clearRect(0, 0, side, side);
  Object.assign(context, { strokeStyle: INK, lineWidth: 1.5 });
  context.beginPath();
  for (const row of neighbours) {
    context.moveTo(...toCanvas(coordinates[item]));
    context.lineTo(...toCanvas(coordinates[row]));
  }
  context.stroke();
  coordinates.forEach((_, row) => {
    traceCircle(row, radius);
    context.fillStyle = `${getClassColour(row)}c0`;
    context.fill();
    if (isItem.has(row)) context.stroke();
  });
  if (outline) {
    const width = 2 * outline.radius * scale;
    context.strokeRect(...toCanvas([outline.x - outline.radius, outline.y + outline.radius]), width, width);
  }
  context.lineWidth = 4;
  traceCircle(item, radius + 7);
  context.stroke();
  canvas.onclick = ({ offsetX, offsetY }) => {
    const [x, y] = [offsetX, offsetY].map((offset) => (offset * side) / canvas.clientWidth);
    const distances = items.map((row) => toCanvas(coordinates[row])).map(([u, v]) => Math.hypot(u - x, v - y));
    selectItem(distances.indexOf(Math.min(...distances)));
  };
}

function renderAnswer({ name, k, answers, neighbours }, index) {
  const verdict = answers[index] === images[items[index]][1] ? "right" : "wrong";
  const basis = k === 1 ? "its nearest example" : `its ${k} nearest examples`;
  const tiles = neighbours[index].map((row) =>
    createElement(
      "figure",
      {},
      setThumbnail(createElement("img", { alt: images[row][0], title: images[row][0] }), row),
      createElement("figcaption", {}, getClassName(row)),
    ),
  );
  return [
    createElement("p", {}, createElement("b", {}, name), ` is ${verdict}: “${classes[answers[index]][0]}”, from ${basis}.`),
    createElement("div", { className: "tiles" }, ...tiles),
  ];
}

function showItem() {
  const index = select.selectedIndex;
  const item = items[index];
  setThumbnail(root.querySelector(".chosen img"), item);
  root.querySelector(".truth").textContent = `The true class of ${images[item][0]} is “${getClassName(item)}”.`;
  root.querySelectorAll(".card").forEach((card, mapIndex) => {
    const { coordinates, machines } = maps[mapIndex];
    const neighbours = machines[0].neighbours[index];
    const [x, y] = coordinates[item];
    const offsets = neighbours.flatMap((row) => [coordinates[row][0] - x, coordinates[row][1] - y]).map(Math.abs);
    const zoomView = { x, y, radius: Math.min(0.25, Math.max(0.06, 1.2 * Math.max(...offsets))) };
    const [overview, zoom] = card.querySelectorAll("canvas");
    drawMap(overview, coordinates, item, neighbours, FULL_VIEW, zoomView);
    drawMap(zoom, coordinates, item, neighbours, zoomView);
    card.querySelector(".answers").replaceChildren(...machines.flatMap((machine) => renderAnswer(machine, index)));
  });
}

select.onchange = showItem;
for (const button of root.querySelectorAll("[data-step]")) {
  button.onclick = () => selectItem(select.selectedIndex + Number(button.dataset.step));
}
showItem();
