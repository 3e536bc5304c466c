// Classify: one multiple-choice question for each picture, with the examples in a collapsible section.

import { h } from "./dom.js";
import { createBoard, createChoices, createExamples, createHeading } from "./pages.js";

let examplesOpen = false;

export default async function createClassifyScreen(app, view) {
  const image = await app.connection.fetchImage(view.position, "whole");
  image.alt = app.getText("picture");
  const answers = createChoices(
    view.options.map((name) => [name, name]),
    (name) => app.submitAction("answer", name),
  );
  const reminder =
    view.examples.length > 0 &&
    h(
      "details",
      { open: examplesOpen, ontoggle: (event) => (examplesOpen = event.target.open) },
      h("summary", {}, app.getText("examples")),
      await createExamples(app, view),
    );
  const picture = createBoard(image.naturalWidth, image.naturalHeight, image);
  return {
    element: h(
      "section.trial",
      {},
      createHeading(app.getText("classify_question")),
      picture,
      h("div.controls", {}, answers, reminder),
    ),
  };
}
