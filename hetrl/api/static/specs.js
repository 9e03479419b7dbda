// The first view: examples, the cluster and the job, and the search for a plan.

import { announce, element, mount, setText } from "./dom.js";
import { changeDraft, CHOICES, discardReplaced, draft, HINTS, replaceSpecs, restoreSpecs } from "./draft.js";
import { Editor } from "./editor.js";
import { importDialog } from "./import.js";
import { planRequest } from "./request.js";
import { Search } from "./search.js";
import { ask, explaining, Refusal } from "./service.js";

const KINDS = ["cluster", "workload", "verl"];

export function showSpecs(root, { job, options, signal }) {
  const parts = mount("specs", root);
  const { form } = parts;
  const editors = {};
  for (const kind of KINDS) {
    const onInput = (text) => changed({ [kind]: text, typed: true });
    const onImport = (text) => openImport(text);
    editors[kind] = new Editor(parts.editors, kind, { signal, onInput, onRead: check, onImport });
  }
  const inUse = () => [editors.cluster, editors[draft().job]];
  const showing = (change) => () => {
    change();
    showDraft();
  };

  const buttons = options.examples.map(({ title, about, cluster, workload }) => {
    const words = [element("b", {}, title), element("span", { class: "hint" }, about)];
    const button = element("button", { type: "button" }, ...words);
    button.onclick = showing(() => replaceSpecs({ cluster, workload, job: "workload" }));
    return button;
  });
  parts.examples.append(...buttons);
  parts.restore.onclick = () => {
    showing(restoreSpecs)();
    form.elements.cluster.focus();
  };
  parts.forget.onclick = showing(discardReplaced);
  const onImported = (cluster) => showing(() => replaceSpecs({ cluster, typed: true }))();
  const openImport = importDialog(root, editors.cluster, onImported, signal);
  parts.import.onclick = () => openImport();

  function showDraft() {
    for (const kind of KINDS) editors[kind].text = draft()[kind];
    for (const name in CHOICES) form.elements[name].value = draft()[name];
    showChoices();
  }

  let checking = new AbortController();
  /** Also takes back whatever was said of the draft as it was. */
  function showChoices() {
    const now = draft();
    options.examples.forEach(({ cluster, workload }, index) => {
      buttons[index].ariaPressed = String(now.job === "workload" && cluster === now.cluster && workload === now.workload);
    });
    const kept = now.replaced.length;
    parts.replaced.hidden = !kept;
    setText(parts.kept, `Your own text was replaced${kept > 1 ? `, and ${kept} versions are kept` : ""}.`);
    editors.workload.hidden = now.job === "verl";
    editors.verl.hidden = parts.hints.hidden = now.job !== "verl";
    parts.longest.hidden = now.objective !== "cost" && !now.max_step_seconds;
    checking.abort();
    search.clear();
    setText(parts.mistake, "");
    for (const kind of KINDS) editors[kind].acquit();
  }

  function changed(changes) {
    changeDraft({ ...changes, planId: null });
    showChoices();
  }

  /** Gives the editor, if the mistake is in one. */
  async function blame({ field, detail }, signal) {
    const [, kind, inside] = /^(cluster|workload|verl)\b\.?(.*)$/s.exec(field) ?? [];
    if (!kind) return null;
    const editor = inUse()[kind === "cluster" ? 0 : 1];
    await editor.blame(inside, detail.slice(`${field}: `.length), signal);
    return editor;
  }

  function check() {
    checking.abort();
    checking = new AbortController();
    const specs = inUse().map((editor) => editor.spec);
    const either = AbortSignal.any([signal, checking.signal]);
    if (!specs.every(Boolean)) return;
    return explaining(parts.mistake, async () => {
      const { name, problem } = await ask("page/checks", either, planRequest(...specs, draft()));
      if (!problem) editors.verl.acquit(name);
      else if (!(await blame(problem, either))) throw new Refusal(problem);
    });
  }

  form.addEventListener("input", ({ target: { name, value } }) => {
    if (!(name in CHOICES)) return;
    changed({ [name]: value, ...(HINTS.includes(name) && { typed: true }) });
    check();
  });
  form.elements.time_limit_seconds.max = options.most_seconds;

  let sent = null;
  async function request(signal) {
    sent = JSON.stringify(draft());
    const specs = await Promise.all(inUse().map((editor) => editor.read(signal)));
    if (!specs.every(Boolean)) return inUse()[specs[0] ? 1 : 0].goToMistake();
    checking.abort();
    setText(parts.mistake, "");
    return planRequest(...specs, draft());
  }

  const search = new Search(parts.search, {
    path: "v1/plans",
    verb: "Searching",
    button: parts.submit,
    onJob: (id) => history.replaceState(null, "", id ? `#/jobs/${id}` : "#/"),
    signal,
    onResult({ plan_id: planId }) {
      if (sent === JSON.stringify(draft())) changeDraft({ planId });
      announce("The plan is ready.");
      history.replaceState(null, "", "#/"); // so that Back leads to the specs, and not here again
      location.hash = `#/plans/${planId}`;
    },
    async onMistake(refusal) {
      const editor = sent && (await blame(refusal, signal));
      if (editor) editor.goToMistake();
      else if (refusal.field in CHOICES) form.elements[refusal.field].focus();
      return Boolean(editor);
    },
  });
  form.onsubmit = (event) => {
    event.preventDefault();
    search.begin(request);
  };
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };

  if (draft().cluster === undefined) buttons[0].click();
  else showDraft();
  if (job) search.resume(job);
}
