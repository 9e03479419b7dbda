// The dialog that starts a run, or says how to give the service a Ray cluster.

import { mount, showFacts, whileBusy } from "./dom.js";
import { cancel, explaining, start } from "./service.js";

export function applyDialog(root, planId, options, signal) {
  if (!options.ray_clusters.length) return mount("no-ray", root).dialog;
  const parts = mount("apply", root);
  const listed = (names) => names.join(", ") || "none";
  parts.cluster.append(...options.ray_clusters.map((name) => new Option(name, name)));
  showFacts(parts.names, {
    "Data sets": listed(options.datasets),
    "Reward functions": listed(options.reward_functions),
    Environments: listed(options.environments),
    Models: listed(options.models),
  });

  let trying = null;
  async function apply() {
    const steps = parts.steps.valueAsNumber || undefined;
    const request = { plan_id: planId, ray_cluster: parts.cluster.value, steps };
    trying = new AbortController();
    const wanted = AbortSignal.any([signal, trying.signal]);
    const run = await start("v1/runs", JSON.stringify(request), wanted);
    if (wanted.aborted) await cancel(`v1/runs/${run.id}`); // the request was already on its way
    else location.hash = `#/runs/${run.id}`;
  }
  parts.form.onsubmit = (event) => {
    event.preventDefault();
    whileBusy(parts.start, () => explaining(parts.problem, apply));
  };
  parts.close.onclick = () => parts.dialog.close();
  parts.dialog.onclose = () => trying?.abort(); // or a run could start long after its user gave up
  return parts.dialog;
}
