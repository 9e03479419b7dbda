// The bodies of requests. Specs are JSON text already, and go in unread.

import { HINTS } from "./draft.js";

export function withSpecs(specs, choices) {
  const keys = [...Object.entries(specs), ...Object.entries(choices).map(([key, value]) => [key, JSON.stringify(value)])];
  return `{${keys.filter(([, text]) => text && text !== '""').map(([key, text]) => `"${key}":${text}`)}}`;
}

/** The service reads a number that is in quotes, so the choices go as they were typed. */
export function planRequest(cluster, job, draft) {
  const { solver, engine, objective, max_step_seconds, time_limit_seconds } = draft;
  const hints = draft.job === "verl" ? Object.fromEntries(HINTS.map((name) => [name, nameOrConfig(`${draft[name]}`)])) : {};
  return withSpecs(
    { cluster, [draft.job]: job },
    { solver, engine, objective, max_step_seconds, time_limit_seconds, ...hints },
  );
}

function nameOrConfig(text) {
  try {
    return text.trim().startsWith("{") ? JSON.parse(text) : text.trim();
  } catch {
    return text; // which the service refuses
  }
}
