// Follows a run: its state, what it has measured beside what was predicted, and its log.

import { curve } from "./curve.js";
import { announce, mount, setText, showFacts, table, whileBusy } from "./dom.js";
import { badge, count, counted, figure, moment, NONE, seconds, sentence, shortId, stepsDone } from "./format.js";
import { ask, cancel, explaining, pause, Refusal } from "./service.js";
import { readRun } from "./steps.js";

const POLL_SECONDS = 1;
const LISTED_STEPS = 5;
const MEDIAN_STEPS = 20;

export async function showRun(root, { id, signal }) {
  const run = await readRun(id, [], signal);
  const predicted = await predictedSeconds(run.plan_id, signal);
  const parts = mount("run", root);
  parts.name.textContent = shortId(id);
  parts.plan.href = `#/plans/${run.plan_id}`;
  parts.plan.hidden = !predicted;
  parts.predicted.textContent = predicted ? seconds(predicted) : NONE;
  showFacts(parts.facts, {
    Started: moment(run.created_at),
    "Ray cluster": run.ray_cluster,
    "Ray job": run.ray_job_id,
    Folder: run.folder,
  });
  const stop = async () => showState(parts, await cancel(`v1/runs/${id}`));
  parts.cancel.onclick = () => parts.confirm.showModal();
  parts.stop.onclick = () => whileBusy(parts.cancel, () => explaining(parts.problem, stop));

  showState(parts, run);
  showSteps(parts, run.steps, predicted);
  requestAnimationFrame(() => parts.log.scrollTo(0, parts.log.scrollHeight)); // once it is on the page
  follow(parts, run, predicted, signal);
}

async function follow(parts, run, predicted, signal) {
  while (!run.finished_at && !signal.aborted) {
    await pause(POLL_SECONDS, signal);
    try {
      const known = run.steps;
      run = await readRun(run.id, known, signal);
      showState(parts, run);
      if (run.steps !== known) showSteps(parts, run.steps, predicted);
    } catch (error) {
      if (error instanceof Refusal) setText(parts.detail, `This may be out of date. ${error.message}`);
      else if (!signal.aborted) throw error;
    }
  }
}

async function predictedSeconds(planId, signal) {
  try {
    return (await ask(`v1/plans/${planId}`, signal)).estimate.step_seconds;
  } catch (error) {
    if (error instanceof Refusal && error.status === 404) return null;
    throw error;
  }
}

function showState(parts, run) {
  const { bar, log } = parts;
  if (parts.state.textContent !== run.state) parts.state.replaceChildren(badge(run.state));
  announce(`The run's state is ${run.state}.`);
  const ending = Boolean(run.finished_at) || run.state === "cancelling";
  if (ending && document.activeElement === parts.cancel) parts.name.parentElement.focus();
  parts.cancel.hidden = ending;
  parts.detail.className = run.state === "failed" ? "problem" : "note";
  setText(parts.detail, run.detail ? sentence(run.detail) : "");
  setText(parts.done, stepsDone(run));
  Object.assign(bar, { hidden: !run.steps_wanted, max: run.steps_wanted ?? 1, value: run.steps_done });

  const following = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  setText(log, run.logs || "Nothing printed yet.");
  if (following) log.scrollTo(0, log.scrollHeight);
}

function showSteps(parts, steps, predicted) {
  const rewards = steps.filter((step) => step.reward !== null).map((step) => [step.step, step.reward]);
  parts.reward.textContent = rewards.length ? figure(rewards.at(-1)[1]) : NONE;
  parts.rewardNote.textContent = rewards.length > 1 ? `from ${figure(rewards[0][1])} at step ${rewards[0][0]}` : "";

  // The median, since a first step warms up and another writes a checkpoint.
  const recent = steps.slice(-MEDIAN_STEPS).map((step) => step.step_seconds).sort((a, b) => a - b);
  const median = (recent[(recent.length - 1) >> 1] + recent[recent.length >> 1]) / 2;
  parts.measured.textContent = steps.length ? seconds(median) : NONE;
  const where = steps.at(-1)?.device === "cpu" ? ", on CPUs" : "";
  parts.measuredNote.textContent = steps.length ? `median of the last ${counted(recent.length, "step")}${where}` : "";
  const ratio = steps.length ? `measured is ${figure(median / predicted)}× this` : "by the cost model";
  parts.predictedNote.textContent = predicted ? ratio : "its plan was deleted";

  const level = predicted && { value: predicted, label: `predicted ${seconds(predicted)}` };
  parts.rewards.replaceChildren(curve("Reward", rewards));
  parts.times.replaceChildren(curve("Seconds", steps.map((step) => [step.step, step.step_seconds]), level));
  parts.latest.hidden = !steps.length;
  parts.steps.replaceChildren(stepTable(steps.slice(-LISTED_STEPS).reverse()));
}

function stepTable(steps) {
  const column = (title, value, format) => ({
    title,
    kind: "number",
    cell: (step) => (typeof value(step) === "number" ? format(value(step)) : NONE),
  });
  const tasks = new Set(steps.flatMap((step) => Object.keys(step.task_seconds)));
  const columns = [
    { title: "Step", cell: (step) => count(step.step) },
    column("Reward", (step) => step.reward, figure),
    column("Whole step", (step) => step.step_seconds, seconds),
    ...[...tasks].map((task) => column(task, (step) => step.task_seconds[task], seconds)),
  ];
  return table(columns, steps);
}
