// Figures and states as a person reads them.

import { element } from "./dom.js";

export const NONE = "–";
const TONES = {
  succeeded: "good", yes: "good", cancelling: "warn", marginal: "warn", failed: "bad", no: "bad", running: "live",
  unreachable: "warn",
};

export const count = (value) => value.toLocaleString("en");
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const seconds = (value) => (value > 0 && value < 0.01 ? `${figure(value * 1000)} ms` : `${figure(value)} s`);
export const shortId = (id) => id.slice(0, 8);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sentence = (text) => capital(text).replace(/(?<![.?!])$/, ".");
export const badge = (state) => element("span", { class: `state ${TONES[state] ?? ""}` }, state);

/** Three significant digits, or more where they come before the point, as in a report. */
export function figure(value) {
  return Math.abs(value) >= 100 ? count(Math.round(value)) : value.toPrecision(3);
}

export function moment(time) {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

/** What Ray last said of a run is no longer known to be so while it does not answer. */
export const runState = (run) => (run.reachable || run.state === "cancelling" ? run.state : "unreachable");

export function stepsDone(run) {
  return count(run.steps_done) + (run.steps_wanted ? ` of ${count(run.steps_wanted)}` : "");
}
