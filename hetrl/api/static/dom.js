// Builds elements. A string given here is always text, and never markup.

export function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Adds a copy of a template to `parent`, and gives its parts by name. */
export function mount(template, parent) {
  const copy = document.getElementById(template).content.cloneNode(true);
  const parts = [...copy.querySelectorAll("[data-part]")].map((node) => [node.dataset.part, node]);
  parent.append(copy);
  return Object.fromEntries(parts);
}

/** Leaves equal text alone, which keeps a selection, and keeps a screen reader from repeating it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function announce(text) {
  setText(document.getElementById("status"), text);
}

/** Each column has a `title`, a `cell` that takes an item, and perhaps a `kind`, which is its class. */
export function table(columns, items) {
  const row = (tag, content) =>
    element("tr", {}, ...columns.map((column) => element(tag, { class: column.kind ?? "" }, content(column))));
  const head = element("thead", {}, row("th", (column) => column.title));
  const rows = items.map((item) => row("td", (column) => column.cell(item)));
  return element("table", {}, head, element("tbody", {}, ...rows));
}

export function showFacts(list, facts) {
  const pair = ([term, value]) => [element("dt", {}, term), element("dd", {}, element("bdi", {}, value))];
  list.replaceChildren(...Object.entries(facts).flatMap(pair));
}

/** Whether the user agrees. `words` has a `title`, a `detail`, and the names of the buttons `yes` and `no`. */
export function confirmed(parent, words) {
  const parts = mount("confirm", parent);
  for (const name in words) parts[name].textContent = words[name];
  parts.dialog.showModal();
  return new Promise((resolve) => {
    parts.dialog.onclose = () => {
      resolve(parts.dialog.returnValue === "yes");
      parts.dialog.remove();
    };
  });
}

/** Does a button's `work` once at a time. A disabled button would lose the keyboard's focus. */
export async function whileBusy(button, work) {
  if (button.getAttribute("aria-disabled")) return;
  button.setAttribute("aria-disabled", "true");
  try {
    await work();
  } finally {
    button.removeAttribute("aria-disabled");
  }
}
