// A stored plan: its views and files, the searches about it, and the ways to run it.

import { applyDialog } from "./apply.js";
import { announce, mount, whileBusy } from "./dom.js";
import { CHOICES, draft, replaceSpecs } from "./draft.js";
import { exportDialog } from "./export.js";
import { shortId } from "./format.js";
import { Search } from "./search.js";
import { ask, download, explaining } from "./service.js";

const PANELS = {
  comparison: { label: "Comparison", verb: "Running each solver in turn" },
  explanation: { label: "Explanation", verb: "Planning again after each change" },
};

export async function showPlan(root, { id, options, signal }) {
  const plan = await ask(`page/plans/${id}`, signal);
  const { name, jobs } = await ask(`page/plans/${id}/jobs`, signal);
  const parts = mount("plan", root);
  [parts.id.textContent, parts.name.textContent] = [shortId(id), name];
  parts.views.innerHTML = plan.html; // the service has escaped every name in it

  parts.edit.onclick = () => {
    // Else the draft has them, with their comments.
    if (draft().planId !== id) replaceSpecs({ ...CHOICES, ...plan.draft, planId: id });
    location.hash = "#/";
  };
  const offer = (button, path, suffix) => {
    const save = () => download(path, `plan-${shortId(id)}.${suffix}`);
    button.onclick = () => whileBusy(button, () => explaining(parts.problem, save));
  };
  offer(parts.json, `v1/plans/${id}`, "json");
  offer(parts.report, `v1/plans/${id}/report`, "html");
  parts.export.onclick = exportDialog(root, id, plan.onVerl, signal);
  const dialog = applyDialog(root, id, options, signal);
  parts.apply.onclick = () => dialog.showModal();
  parts.apply.hidden = plan.hasLaunch; // which could name any code, so the service runs none

  for (const kind in PANELS) {
    const panel = mount("panel", parts.panels);
    panel.seconds.max = options.most_seconds;
    panel.seconds.value = draft().time_limit_seconds;
    showPanel(panel, kind, parts[kind], id, jobs[kind], signal);
  }
}

function showPanel(parts, kind, button, planId, lastJob, signal) {
  const search = new Search(parts.search, {
    path: `v1/${kind}s`,
    verb: PANELS[kind].verb,
    button,
    signal,
    async onResult(job) {
      parts.result.innerHTML = (await ask(`page/results/${job.id}`, signal)).html;
      announce(`The ${kind} is ready.`);
    },
  });
  parts.root.ariaLabel = PANELS[kind].label;
  parts.root.hidden = !lastJob;
  button.onclick = () => {
    parts.root.hidden = false;
    parts.again.requestSubmit();
  };
  parts.again.onsubmit = (event) => {
    event.preventDefault();
    button.focus({ preventScroll: true }); // the form is hidden while the search lasts
    search.begin(() => JSON.stringify({ plan_id: planId, time_limit_seconds: parts.seconds.valueAsNumber }));
  };
  if (lastJob) search.resume(lastJob);
}
