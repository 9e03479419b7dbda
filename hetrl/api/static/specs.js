// The first view: examples, the two specs, and the search for a plan.

import { announce, element, mount } from "./dom.js";
import { changeDraft, draft, KINDS, replaceSpecs, restoreSpecs } from "./draft.js";
import { Editor } from "./editor.js";
import { Search, searchRequest } from "./search.js";

const CHOICES = ["solver", "objective", "time_limit_seconds"];

export function showSpecs(root, { job, options, signal }) {
  const parts = mount("specs", root);
  const { form } = parts;
  const editors = {};
  for (const kind of KINDS) {
    editors[kind] = new Editor(parts.editors, kind, signal, (text) => {
      changeDraft({ [kind]: text, typed: true, planId: null });
      markExample();
    });
  }

  const buttons = options.examples.map((example) => {
    const words = [element("b", {}, example.title), element("span", { class: "hint" }, example.about)];
    const button = element("button", { type: "button" }, ...words);
    button.onclick = () => {
      replaceSpecs(example);
      showDraft();
    };
    return button;
  });
  parts.examples.append(...buttons);
  parts.restore.onclick = () => {
    restoreSpecs();
    showDraft();
    form.elements.cluster.focus();
  };

  function markExample() {
    const now = draft();
    options.examples.forEach((example, index) => {
      buttons[index].ariaPressed = String(KINDS.every((kind) => example[kind] === now[kind]));
    });
    parts.replaced.hidden = !now.replaced || now.typed;
  }

  function showDraft() {
    for (const kind of KINDS) editors[kind].text = draft()[kind];
    markExample();
  }

  for (const name of CHOICES) {
    const control = form.elements[name];
    control.value = draft()[name];
    control.oninput = () => changeDraft({ [name]: control.value });
  }
  form.elements.time_limit_seconds.max = options.most_seconds;

  let sent = null;
  async function request(signal) {
    sent = draft();
    const [cluster, workload] = await Promise.all(KINDS.map((kind) => editors[kind].read(signal)));
    if (!cluster || !workload) return editors[cluster ? "workload" : "cluster"].goToMistake();
    const { solver, objective, time_limit_seconds: limit } = sent;
    return searchRequest({ cluster, workload }, { solver, objective, time_limit_seconds: Number(limit) });
  }

  const search = new Search(parts.search, {
    path: "v1/plans",
    verb: "Searching",
    button: parts.submit,
    address: (id) => (id ? `#/jobs/${id}` : "#/"),
    signal,
    onResult({ plan_id: planId }) {
      if (KINDS.every((kind) => sent?.[kind] === draft()[kind])) changeDraft({ planId });
      announce("The plan is ready.");
      history.replaceState(null, "", "#/"); // so that Back leads to the specs, and not here again
      location.hash = `#/plans/${planId}`;
    },
    async onMistake({ field, detail }) {
      const [, kind, inside] = /^(cluster|workload)\b\.?(.*)$/s.exec(field) ?? [];
      if (kind) await editors[kind].blame(inside, detail.slice(`${field}: `.length));
      else if (CHOICES.includes(field)) form.elements[field].focus();
      return Boolean(kind);
    },
  });
  form.onsubmit = (event) => {
    event.preventDefault();
    search.begin(request);
  };
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };

  if (draft().cluster === undefined) replaceSpecs(options.examples[0]);
  showDraft();
  if (job) search.resume(job);
}
