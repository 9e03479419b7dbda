// The specs and choices that the user is working on.

import { keep, recall } from "./saved.js";

export const KINDS = ["cluster", "workload"];
const USUAL = { solver: "hybrid", objective: "time", time_limit_seconds: "10" };

/** `typed` says that the text is the user's own, `replaced` holds what was, and `planId` is its plan's. */
export const draft = () => ({ ...USUAL, ...recall("draft") });

export function changeDraft(changes) {
  keep("draft", { ...draft(), ...changes });
}

/** Keeps the user's own text, to be brought back. */
export function replaceSpecs({ cluster, workload }, planId = null) {
  const old = draft();
  const replaced = old.typed ? { cluster: old.cluster, workload: old.workload } : old.replaced;
  changeDraft({ cluster, workload, planId, replaced, typed: false });
}

export function restoreSpecs() {
  changeDraft({ ...draft().replaced, planId: null, replaced: null, typed: true });
}
