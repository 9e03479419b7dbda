// Keeps a copy of a run's steps, asking only for the new ones.

import { ask } from "./service.js";

/** Gives the run, with all its steps. `known` are those of the last call. */
export async function readRun(id, known, signal) {
  let steps = known;
  for (;;) {
    // The last step is asked for again. If it is gone or has changed, the run went back to a checkpoint.
    const last = steps.at(-1);
    const run = await ask(`v1/runs/${id}?after_step=${last ? last.step - 1 : 0}`, signal);
    if (last && JSON.stringify(run.steps[0]) !== JSON.stringify(last)) {
      steps = [];
      continue;
    }
    const fresh = run.steps.slice(last ? 1 : 0);
    if (fresh.length) steps = steps.concat(fresh);
    if (!fresh.length || steps.at(-1).step >= run.steps_done) return { ...run, steps };
  }
}
