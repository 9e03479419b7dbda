// The dialog that makes a cluster of what a tool printed.

import { mount, whileBusy } from "./dom.js";
import { withSpecs } from "./request.js";
import { keep, recall } from "./saved.js";
import { ask, explaining, Refusal } from "./service.js";

const listed = (text) => (text.trim() ? text.split(",").map((name) => name.trim()) : "");

/** Gives the function that opens it, perhaps with a text. */
export function importDialog(root, editor, onImported, signal) {
  const parts = mount("import", root);
  const { text, node, region, gpu, link, adds } = parts.form.elements;
  text.value = recall("pasted") ?? "";
  parts.form.oninput = () => {
    keep("pasted", text.value);
    parts.problem.textContent = "";
  };

  async function load() {
    const into = adds.checked ? await editor.read(signal) : "";
    if (into === null) throw new Refusal({ detail: "the cluster that you have has a mistake; mend that first" });
    const names = { node: node.value.trim(), region: region.value.trim(), gpu: listed(gpu.value), link: listed(link.value) };
    const { yaml } = await ask("v1/imports", signal, withSpecs({ into }, { text: text.value, ...names }));
    parts.dialog.close();
    onImported(yaml);
  }
  parts.form.onsubmit = (event) => {
    event.preventDefault();
    whileBusy(parts.start, () => explaining(parts.problem, load));
  };
  parts.close.onclick = () => parts.dialog.close();
  return (pasted) => {
    parts.dialog.showModal();
    if (!pasted) return;
    [text.value, adds.checked] = [pasted, false];
    parts.form.requestSubmit();
  };
}
