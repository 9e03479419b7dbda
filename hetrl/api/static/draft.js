// The specs and choices that the user is working on, and the texts of theirs that something replaced.

import { keep, recall } from "./saved.js";

export const HINTS = [
  "model", "reward_model", "mean_prompt", "mean_response", "mean_turns", "tool_seconds", "max_tool_seconds",
  "tool_tokens", "oversampling", "reward_seconds", "reward_tokens", "image_tokens",
];
export const CHOICES = {
  job: "workload", solver: "hybrid", engine: "", objective: "time", max_step_seconds: "", time_limit_seconds: "10",
  ...Object.fromEntries(HINTS.map((name) => [name, ""])),
};

/** `typed` says that the text is the user's own, `replaced` lists those that were, and `planId` is its plan's. */
export function draft() {
  const saved = recall("draft");
  return { ...CHOICES, workload: "", verl: "", ...saved, replaced: [saved?.replaced ?? []].flat() };
}

export function changeDraft(changes) {
  keep("draft", { ...draft(), ...changes });
}

function ownTexts({ typed, replaced, planId, ...all }) {
  return typed ? [all] : [];
}

export function replaceSpecs(changes) {
  const old = draft();
  changeDraft({ planId: null, typed: false, ...changes, replaced: [...ownTexts(old), ...old.replaced] });
}

/** What it replaces in turn goes to the back, so that asking again reaches each. */
export function restoreSpecs() {
  const old = draft();
  const [latest, ...others] = old.replaced;
  changeDraft({ ...latest, planId: null, typed: true, replaced: [...others, ...ownTexts(old)] });
}

export function discardReplaced() {
  changeDraft({ replaced: draft().replaced.slice(1) });
}
