// Follows a run: its state, what it has measured beside what was predicted, and its log.

import { curve } from "./curve.js";
import { announce, confirmed, element, mount, setText, showFacts, table, whileBusy } from "./dom.js";
import { badge, count, counted, figure, moment, NONE, runState, seconds, sentence, shortId, stepsDone } from "./format.js";
import { showLog } from "./log.js";
import { cancel, explaining, pause, Refusal, start } from "./service.js";
import { readRun } from "./steps.js";

const POLL_SECONDS = 1;
const LISTED_STEPS = 5;
const MEDIAN_STEPS = 20;
const CANCEL = {
  title: "Cancel this run?",
  detail: "Ray stops it and frees its GPUs. You can resume it from its last checkpoint; the steps since are lost.",
  yes: "Cancel the run",
  no: "Keep it running",
};
const FORCE = {
  title: "End this run without Ray's answer?",
  detail: "Do so if its cluster is gone. If the job is in fact still running there, you must stop it there.",
  yes: "End the run",
  no: "Keep waiting",
};

export async function showRun(root, { id, signal }) {
  let run = await readRun(id, [], signal);
  const parts = mount("run", root);
  parts.name.textContent = shortId(id);
  parts.plan.href = `#/plans/${run.plan_id}`;

  function show(now, before = null) {
    const differs = (...keys) => keys.some((key) => JSON.stringify(now[key]) !== JSON.stringify(before?.[key]));
    showState(parts, now);
    if (differs("ray_job_id", "replans")) showHistory(parts, now);
    if (now.steps !== before?.steps || differs("predicted_step_seconds")) showSteps(parts, now);
    run = now;
  }
  const refresh = async () => show(await readRun(id, run.steps, signal), run);

  let following = false;
  async function follow() {
    if (following) return;
    for (following = true; !run.finished_at && !signal.aborted; ) {
      await pause(POLL_SECONDS, signal);
      await refresh().catch((error) => {
        if (error instanceof Refusal) setText(parts.detail, `This may be out of date. ${error.message}`);
        else if (!signal.aborted) throw error;
      });
    }
    following = false;
  }

  const offer = (button, words, act) => {
    button.onclick = async () => {
      if (words && !(await confirmed(root, words))) return;
      await whileBusy(button, () => explaining(parts.problem, () => act().finally(refresh)));
      follow();
    };
  };
  offer(parts.cancel, CANCEL, () => cancel(`v1/runs/${id}`));
  offer(parts.force, FORCE, () => cancel(`v1/runs/${id}?force=true`));
  offer(parts.resume, null, () => start(`v1/runs/${id}/resume`, "{}", signal));

  show(run);
  requestAnimationFrame(() => parts.log.scrollTo(0, parts.log.scrollHeight)); // once it is on the page
  follow();
}

function showState(parts, run) {
  const state = runState(run);
  if (parts.state.textContent !== state) parts.state.replaceChildren(badge(state));
  announce(`The run's state is ${state}.`);
  const offered = {
    cancel: !run.finished_at && run.state !== "cancelling",
    force: run.state === "cancelling",
    resume: ["failed", "cancelled"].includes(run.state),
  };
  for (const [name, applies] of Object.entries(offered)) {
    if (!applies && document.activeElement === parts[name]) parts.name.parentElement.focus();
    parts[name].hidden = !applies;
  }
  parts.detail.className = run.state === "failed" ? "problem" : "note";
  setText(parts.detail, run.detail ? sentence(run.detail) : "");
  parts.trained.hidden = !run.model;
  setText(parts.model, run.model ?? "");
  setText(parts.done, stepsDone(run));
  Object.assign(parts.bar, { hidden: !run.steps_wanted, max: run.steps_wanted ?? 1, value: run.steps_done });
  showLog(parts.log, run.logs);
}

function showHistory(parts, run) {
  const { ray_cluster: cluster, ray_job_id: job, folder } = run;
  showFacts(parts.facts, { Started: moment(run.created_at), "Ray cluster": cluster, "Ray job": job, Folder: folder });
  const notes = run.replans.map(({ after_step: step, reason, plan_id: id }) => {
    const link = id ? element("a", { href: `#/plans/${id}` }, "Open the plan that replaced it") : "";
    return element("p", { class: "note" }, `After step ${count(step)}: `, element("bdi", {}, reason), " ", link);
  });
  parts.replans.replaceChildren(...notes);
}

function showSteps(parts, { steps, predicted_step_seconds: predicted, replans }) {
  const rewards = steps.filter((step) => step.reward !== null).map((step) => [step.step, step.reward]);
  parts.reward.textContent = rewards.length ? figure(rewards.at(-1)[1]) : NONE;
  parts.rewardNote.textContent = rewards.length > 1 ? `from ${figure(rewards[0][1])} at step ${rewards[0][0]}` : "";

  // The median, since a first step warms up and another writes a checkpoint.
  const onThisPlan = steps.filter((step) => step.placement === steps.at(-1).placement);
  const recent = onThisPlan.slice(-MEDIAN_STEPS).map((step) => step.step_seconds).sort((a, b) => a - b);
  const median = (recent[(recent.length - 1) >> 1] + recent[recent.length >> 1]) / 2;
  parts.measured.textContent = steps.length ? seconds(median) : NONE;
  const where = steps.at(-1)?.device === "cpu" ? ", on CPUs" : "";
  parts.measuredNote.textContent = steps.length ? `median of the last ${counted(recent.length, "step")}${where}` : "";
  const ratio = steps.length ? `measured is ${figure(median / predicted)}× this` : "by the cost model";
  parts.predicted.textContent = predicted ? seconds(predicted) : NONE;
  parts.predictedNote.textContent = predicted ? `${replans.length ? "for the new plan; " : ""}${ratio}` : "";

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
