// The stored plans, searches and runs, newest first, kept up to date.

import { confirmed, element, mount, table, whileBusy } from "./dom.js";
import { badge, count, figure, moment, NONE, runState, seconds, sentence, shortId, stepsDone } from "./format.js";
import { progressText } from "./search.js";
import { ask, cancel, explaining, pause, remove } from "./service.js";

const POLL_SECONDS = 2;
const PAGE = 50;
const MOST_AT_ONCE = 1000;

const name = (text) => element("bdi", {}, text ?? NONE);
const link = (path, id) => element("a", { href: `#/${path}` }, element("code", {}, shortId(id)));
const noted = (first, note) => element("div", {}, first, element("small", {}, note ?? ""));
const jobPath = (job) => {
  const planId = job.plan_id ?? job.about_plan_id;
  return planId ? `plans/${planId}` : `jobs/${job.id}`;
};

const PLANS = {
  path: "v1/plans",
  title: "Plans",
  none: "No plans yet. Each one that you find is stored here.",
  next: { href: "#/", textContent: "Make a plan" },
  columns: [
    { title: "Plan", cell: (plan) => link(`plans/${plan.id}`, plan.id) },
    { title: "Name", kind: "words", cell: (plan) => noted(name(plan.name), plan.cluster_name) },
    { title: "GPUs", kind: "number minor", cell: (plan) => `${count(plan.gpus_used)} of ${count(plan.gpus)}` },
    { title: "Predicted step", kind: "number", cell: (plan) => seconds(plan.step_seconds) },
    { title: "Price", kind: "number minor", cell: (plan) => (plan.price_per_step ? figure(plan.price_per_step) : NONE) },
    { title: "Objective", kind: "minor", cell: (plan) => noted(plan.objective === "cost" ? "price" : "step", plan.solver) },
    { title: "Engine", kind: "minor", cell: (plan) => plan.engine },
    { title: "Fits", kind: "minor", cell: (plan) => badge(plan.fits) },
    { title: "Made", kind: "minor", cell: (plan) => moment(plan.created_at) },
  ],
  action: {
    name: "Delete",
    applies: () => true,
    async act(plan, root) {
      const detail = `${plan.name}. Its runs go on.`;
      const words = { title: "Delete this plan?", detail, yes: "Delete the plan", no: "Keep it" };
      if (await confirmed(root, words)) await remove(`v1/plans/${plan.id}`);
    },
  },
};
const SEARCHES = {
  path: "v1/jobs",
  title: "Searches",
  none: "No searches yet. Each goes on when you leave its screen, and can be cancelled here.",
  next: { href: "#/", textContent: "Make a plan" },
  columns: [
    { title: "Search", cell: (job) => (job.kind === "plan" || job.about_plan_id ? link(jobPath(job), job.id) : shortId(job.id)) },
    { title: "State", cell: (job) => badge(job.state) },
    { title: "For", kind: "words", cell: (job) => noted(name([job.kind, job.name].filter(Boolean).join(" of ")), progressText(job)) },
    { title: "Started", kind: "minor", cell: (job) => moment(job.created_at) },
  ],
  action: { name: "Cancel", applies: (job) => !job.finished_at, act: (job) => cancel(`v1/jobs/${job.id}`) },
};
const RUNS = {
  path: "v1/runs",
  title: "Runs",
  none: "No runs yet. Open a plan, and apply it to a Ray cluster.",
  next: { href: "#/plans", textContent: "Choose a plan" },
  columns: [
    { title: "Run", cell: (run) => link(`runs/${run.id}`, run.id) },
    { title: "State", kind: "words", cell: (run) => noted(badge(runState(run)), run.detail && sentence(run.detail)) },
    { title: "Steps", kind: "number", cell: stepsDone },
    { title: "Ray cluster", kind: "words minor", cell: (run) => name(run.ray_cluster) },
    { title: "Plan", kind: "minor", cell: (run) => link(`plans/${run.plan_id}`, run.plan_id) },
    { title: "Started", kind: "minor", cell: (run) => moment(run.created_at) },
  ],
};

export const showPlans = (root, { signal }) => showList(root, PLANS, signal);
export const showSearches = (root, { signal }) => showList(root, SEARCHES, signal);
export const showRuns = (root, { signal }) => showList(root, RUNS, signal);

async function showList(root, list, signal) {
  const parts = mount("list", root);
  const columns = list.action ? [...list.columns, { title: "", cell: actionButton }] : list.columns;
  let wanted = PAGE;

  function actionButton(item) {
    const { name, applies, act } = list.action;
    if (!applies(item)) return "";
    const button = element("button", { type: "button", "aria-label": `${name} ${shortId(item.id)}` }, name);
    button.onclick = () => whileBusy(button, () => explaining(parts.problem, () => act(item, root).then(refresh)));
    return button;
  }

  async function refresh() {
    const items = [];
    let cursor = "";
    do {
      const page = await ask(`${list.path}?limit=${Math.min(wanted - items.length, MOST_AT_ONCE)}&cursor=${cursor}`, signal);
      items.push(...page.items);
      cursor = page.next_cursor;
    } while (cursor && items.length < wanted);
    showChanges(parts.rows, table(columns, items));
    [parts.rows.hidden, parts.empty.hidden, parts.more.hidden] = [!items.length, items.length > 0, !cursor];
  }

  async function follow() {
    while (!signal.aborted) {
      await pause(POLL_SECONDS, signal);
      await refresh().catch(() => null); // the next turn tries again
    }
  }

  await refresh();
  parts.title.textContent = list.title;
  parts.none.textContent = list.none;
  Object.assign(parts.next, list.next);
  parts.more.onclick = () =>
    whileBusy(parts.more, async () => {
      const shown = wanted;
      wanted += PAGE;
      await explaining(parts.problem, refresh);
      parts.rows.querySelector("tbody").rows[shown]?.querySelector("a")?.focus();
    });
  follow();
}

/** Cells that are as they were stay, with the focus and any click that is under way. */
function showChanges(parent, fresh) {
  const [before, after] = [parent, fresh].map((node) => [...node.querySelectorAll("td")]);
  if (!before.length || before.length !== after.length) return parent.replaceChildren(fresh);
  before.forEach((cell, index) => cell.isEqualNode(after[index]) || cell.replaceWith(after[index]));
}
