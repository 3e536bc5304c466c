// Show a hint above each table or chart that is wider than the screen, since phones hide scroll bars.
for (const region of document.querySelectorAll(".scroll")) {
  const hint = document.createElement("p");
  Object.assign(hint, { className: "file scroll-hint", textContent: "Scroll sideways to see all of it →", hidden: true });
  region.before(hint);
  const observer = new ResizeObserver(() => {
    hint.hidden = region.scrollWidth <= region.clientWidth + 1;
  });
  for (const element of [region, ...region.children]) observer.observe(element);
}

// Expand the collapsed sections while printing.
let opened = [];
addEventListener("beforeprint", () => {
  opened.push(...document.querySelectorAll("details.fold:not([open])"));
  for (const fold of opened) fold.open = true;
});
addEventListener("afterprint", () => {
  for (const fold of opened) fold.open = false;
  opened = [];
});

// When Back loads the page again, the browser restores each menu's choice without a change event.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) return;
  setTimeout(() => {
    for (const menu of document.querySelectorAll("select")) {
      if (menu.selectedIndex > 0) menu.dispatchEvent(new Event("change"));
    }
  });
});
