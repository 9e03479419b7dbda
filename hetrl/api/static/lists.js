// The stored plans and runs, newest first.

import { element, mount, table, whileBusy } from "./dom.js";
import { badge, count, moment, NONE, seconds, shortId, stepsDone } from "./format.js";
import { ask, explaining } from "./service.js";

const name = (text) => element("bdi", {}, text ?? NONE);
const link = (kind, id) => element("a", { href: `#/${kind}/${id}` }, element("code", {}, shortId(id)));

const PLANS = {
  kind: "plans",
  title: "Plans",
  none: "No plans yet. Each one that you find is stored here.",
  next: { href: "#/", textContent: "Make a plan" },
  columns: [
    { title: "Plan", cell: (plan) => link("plans", plan.id) },
    { title: "Job", kind: "words", cell: (plan) => name(`${plan.algorithm.toUpperCase()} on ${plan.actor}`) },
    { title: "Cluster", kind: "words minor", cell: (plan) => name(plan.cluster_name) },
    { title: "GPUs", kind: "number minor", cell: (plan) => count(plan.gpus) },
    { title: "Predicted step", kind: "number", cell: (plan) => seconds(plan.step_seconds) },
    { title: "Fits", kind: "minor", cell: (plan) => badge(plan.fits) },
    { title: "Solver", kind: "minor", cell: (plan) => plan.solver ?? NONE },
    { title: "Made", kind: "minor", cell: (plan) => moment(plan.created_at) },
  ],
};
const RUNS = {
  kind: "runs",
  title: "Runs",
  none: "No runs yet. Open a plan, and apply it to a Ray cluster.",
  next: { href: "#/plans", textContent: "Choose a plan" },
  columns: [
    { title: "Run", cell: (run) => link("runs", run.id) },
    { title: "State", cell: (run) => badge(run.state) },
    { title: "Steps", kind: "number", cell: stepsDone },
    { title: "Ray cluster", kind: "words minor", cell: (run) => name(run.ray_cluster) },
    { title: "Plan", kind: "minor", cell: (run) => link("plans", run.plan_id) },
    { title: "Started", kind: "minor", cell: (run) => moment(run.created_at) },
  ],
};

export const showPlans = (root, { signal }) => showList(root, PLANS, signal);
export const showRuns = (root, { signal }) => showList(root, RUNS, signal);

async function showList(root, list, signal) {
  const parts = mount("list", root);
  const items = [];
  let cursor = "";
  async function extend() {
    const page = await ask(`v1/${list.kind}?cursor=${cursor}`, signal);
    const shown = items.length;
    items.push(...page.items);
    cursor = page.next_cursor;
    parts.rows.replaceChildren(table(list.columns, items));
    if (shown) parts.rows.querySelector("tbody").rows[shown]?.querySelector("a").focus();
    parts.more.hidden = !cursor;
  }
  await extend();
  parts.title.textContent = list.title;
  parts.none.textContent = list.none;
  Object.assign(parts.next, list.next);
  (items.length ? parts.rows : parts.empty).hidden = false;
  parts.more.onclick = () => whileBusy(parts.more, () => explaining(parts.problem, extend));
}
