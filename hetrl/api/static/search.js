// A search's job, from the request to its end, with its progress and a way to cancel it.

import { announce, mount, setText } from "./dom.js";
import { counted, figure, seconds } from "./format.js";
import { ask, cancel, explaining, pause, Refusal, start } from "./service.js";

const QUICKEST_POLL_SECONDS = 0.1;
const SLOWEST_POLL_SECONDS = 1;

export function progressText({ progress, problem }) {
  const { phase, evaluations, step_seconds: step, price_per_step: price } = progress ?? {};
  const best = price ? `lowest predicted price so far ${figure(price)} a step` : step && `best predicted step so far ${seconds(step)}`;
  return problem?.detail ?? [phase, evaluations && counted(evaluations, "evaluation"), best].filter(Boolean).join(" · ");
}

export class Search {
  #parts;
  #view;

  /** `view` has the `path` to post to, a `verb`, the `button` that starts it, `onResult` and `signal`. It may have
   * `onJob`, which takes an id or null, and `onMistake`, which says whether it showed a refusal. */
  constructor(parent, view) {
    this.#parts = mount("search", parent);
    this.#view = view;
  }

  /** `request` takes a signal, and gives the body, or null if there is none to send. */
  begin(request) {
    return this.#run(async (signal) => {
      const body = await request(signal);
      return body && start(this.#view.path, body, signal);
    });
  }

  resume(id) {
    return this.#run(() => ask(`v1/jobs/${id}`, this.#view.signal));
  }

  /** Takes back what was said of the last search. */
  clear() {
    [this.#parts.problem.textContent, this.#parts.cancelled.hidden] = ["", true];
  }

  async #run(findJob) {
    const { progress, problem, cancelled, cancel: cancelButton } = this.#parts;
    const { button, signal, onJob, onResult, onMistake } = this.#view;
    if (!progress.hidden) return;
    const cancelling = new AbortController();
    cancelButton.onclick = (event) => {
      if (event.detail > 1) return; // a double click that began the search, before this scrolled under it
      setText(this.#parts.state, "Cancelling");
      cancelling.abort();
    };
    this.#show(null);
    [progress.hidden, cancelled.hidden, button.ariaDisabled] = [false, true, "true"];
    progress.scrollIntoView({ block: "nearest" });
    let job = null;
    await explaining(problem, async () => {
      try {
        const either = AbortSignal.any([signal, cancelling.signal]);
        if (!(job = await findJob(either))) return;
        if (!signal.aborted) onJob?.(job.id);
        job = await this.#follow(job, either, cancelling.signal);
        signal.throwIfAborted();
        if (job.state === "failed") throw new Refusal(job.problem);
        if (job.state === "succeeded") await onResult(job);
      } catch (error) {
        if (!(error instanceof Refusal && (await onMistake?.(error)))) throw error;
      }
    });
    if (signal.aborted) return;
    if (job?.state !== "succeeded") onJob?.(null);
    if (progress.contains(document.activeElement)) button.focus();
    [progress.hidden, button.ariaDisabled] = [true, null];
    cancelled.hidden = job ? job.state !== "cancelled" : !cancelling.signal.aborted;
    if (!cancelled.hidden) announce(cancelled.textContent);
    if (problem.textContent) problem.scrollIntoView({ block: "nearest" });
  }

  /** Leaving the view only stops the following: the job goes on, and a plan still comes to be stored. */
  async #follow(job, signal, cancelled) {
    const path = `v1/jobs/${job.id}`;
    try {
      for (let wait = QUICKEST_POLL_SECONDS; !job.finished_at; wait *= 1.3) {
        signal.throwIfAborted();
        this.#show(job);
        await pause(Math.min(wait, SLOWEST_POLL_SECONDS), signal);
        job = await ask(path, signal);
      }
      return job;
    } catch (error) {
      if (!cancelled.aborted) throw error;
      return cancel(path);
    }
  }

  #show(job) {
    const state = { queued: "Waiting for a free worker", running: this.#view.verb }[job?.state] ?? "Starting";
    setText(this.#parts.state, state);
    setText(this.#parts.figures, progressText(job ?? {}));
    this.#parts.others.hidden = job?.state !== "queued";
    announce(state);
  }
}
