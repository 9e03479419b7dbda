// A stored plan: its views, its files, the comparison of solvers on its specs, and the way to a run.

import { applyDialog } from "./apply.js";
import { announce, mount, whileBusy } from "./dom.js";
import { draft, replaceSpecs } from "./draft.js";
import { shortId } from "./format.js";
import { Search, searchRequest } from "./search.js";
import { ask, download, explaining } from "./service.js";

export async function showPlan(root, { id, job, options, signal }) {
  const { html, specs } = await ask(`page/plans/${id}`, signal);
  const parts = mount("plan", root);
  parts.name.textContent = shortId(id);
  parts.views.innerHTML = html; // the service has escaped every name in it

  parts.edit.onclick = () => {
    if (draft().planId !== id) replaceSpecs(specs, id); // else the draft has them, with their comments
    location.hash = "#/";
  };
  const offer = (button, path, suffix) => {
    const save = () => download(path, `plan-${shortId(id)}.${suffix}`);
    button.onclick = () => whileBusy(button, () => explaining(parts.problem, save));
  };
  offer(parts.json, `v1/plans/${id}`, "json");
  offer(parts.report, `v1/plans/${id}/report`, "html");
  const dialog = applyDialog(root, id, options, signal);
  parts.apply.onclick = () => dialog.showModal();

  const search = new Search(parts.search, {
    path: "v1/comparisons",
    verb: "Running each solver in turn",
    button: parts.compare,
    address: (job) => `#/plans/${id}${job ? `/comparisons/${job}` : ""}`,
    signal,
    async onResult(job) {
      parts.ranking.innerHTML = (await ask(`page/comparisons/${job.id}`, signal)).html;
      announce("The comparison is ready.");
    },
  });
  parts.seconds.max = options.most_seconds;
  parts.seconds.value = draft().time_limit_seconds;
  parts.comparison.hidden = !job;
  parts.compare.onclick = () => {
    parts.comparison.hidden = false;
    parts.again.requestSubmit();
  };
  parts.again.onsubmit = (event) => {
    event.preventDefault();
    parts.compare.focus({ preventScroll: true }); // the form is hidden while the search lasts
    search.begin(() => searchRequest(specs, { time_limit_seconds: parts.seconds.valueAsNumber }));
  };
  if (job) search.resume(job);
}
