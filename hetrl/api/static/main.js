// Shows the view that the address names, so that a reload, a link and Back all keep one's place.

import { element, mount } from "./dom.js";
import { showPlans, showRuns, showSearches } from "./lists.js";
import { showPlan } from "./plan.js";
import { showRun } from "./run.js";
import { ask, Refusal } from "./service.js";
import { showSpecs } from "./specs.js";

const VIEWS = [
  [/^\/?(?:jobs\/(?<job>\w+))?$/, showSpecs],
  [/^\/plans$/, showPlans],
  [/^\/plans\/(?<id>\w+)(?:\/.*)?$/, showPlan],
  [/^\/searches$/, showSearches],
  [/^\/runs$/, showRuns],
  [/^\/runs\/(?<id>\w+)$/, showRun],
];
const main = document.querySelector("main");
let visit = null;
let options = null;

async function show() {
  const first = !visit;
  visit?.abort();
  visit = new AbortController();
  const { signal } = visit;
  const place = location.hash.slice(1);
  const section = `#/${/^\/(plans|searches|runs)/.exec(place)?.[1] ?? ""}`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === section ? "page" : null;
  main.replaceChildren(element("p", { class: "loading" }, element("span", { class: "spinner" }), "Loading…"));

  const root = element("div");
  try {
    const [pattern, view] = VIEWS.find(([pattern]) => pattern.test(place)) ?? [];
    if (!view) throw new Refusal({ status: 404, detail: "this page has nothing at that address" });
    options ??= await ask("page/options", signal);
    await view(root, { ...pattern.exec(place).groups, options, signal });
  } catch (error) {
    if (signal.aborted) return;
    if (!(error instanceof Refusal)) throw error;
    showFailure(root, error);
  }
  if (signal.aborted) return;
  main.replaceChildren(root);
  const heading = root.querySelector("h1");
  document.title = `${heading.firstChild.textContent.trim()} · HetRL`;
  if (!first) heading.focus({ preventScroll: true });
}

function showFailure(root, refusal) {
  root.replaceChildren();
  const parts = mount("failure", root);
  parts.title.textContent = refusal.status === 404 ? "Not found" : "This could not be shown";
  parts.detail.textContent = refusal.message;
  parts.retry.onclick = show;
}

addEventListener("hashchange", show);
show();
