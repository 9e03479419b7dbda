// The dialog that gives a plan as a script: for verl, Slurm or KubeRay.

import { element, mount } from "./dom.js";
import { shortId } from "./format.js";
import { ask, explaining, save } from "./service.js";

const SUFFIXES = { shell: "sh", slurm: "sbatch", kuberay: "yaml" };

/** Gives the function that opens it. */
export function exportDialog(root, planId, onVerl, signal) {
  const parts = mount("export", root);
  const { launcher, text, warnings } = parts;
  launcher.value = onVerl ? "shell" : "slurm";
  let asking = null;
  function show() {
    asking?.abort();
    asking = new AbortController();
    [text.textContent, warnings.textContent, parts.save.hidden] = ["", "", true];
    explaining(parts.problem, async () => {
      const path = `page/plans/${planId}/script?launcher=${launcher.value}`;
      const found = await ask(path, AbortSignal.any([signal, asking.signal]));
      [text.textContent, parts.save.hidden] = [found.text, false];
      warnings.append(...found.warnings.map((warning) => element("li", {}, warning)));
    });
  }
  launcher.onchange = show;
  parts.save.onclick = () => save(new Blob([text.textContent]), `plan-${shortId(planId)}.${SUFFIXES[launcher.value]}`);
  return () => {
    parts.dialog.showModal();
    show();
  };
}
