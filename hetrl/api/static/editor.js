// One spec's text, with numbered lines, and its first mistake under it.

import { element, mount, setText } from "./dom.js";
import { capital } from "./format.js";
import { ask, Refusal } from "./service.js";

const TYPING_MILLISECONDS = 350;
const TITLES = {
  cluster: ["Cluster", "YAML or JSON"],
  workload: ["Workload", "YAML or JSON; models by catalog name or inline keys"],
  verl: ["verl script", "Or a list of overrides. It is read, and never run."],
};

export class Editor {
  #kind;
  #parts;
  #view;
  #timer;
  #reading = new AbortController();
  #line = null;
  #answer = null;

  /** `view` has a `signal`, `onInput`, `onRead` and `onImport`. */
  constructor(parent, kind, view) {
    this.#kind = kind;
    this.#view = view;
    const { input, label, hint, verdict, sheet } = (this.#parts = mount("editor", parent));
    [label.textContent, hint.textContent] = TITLES[kind];
    label.htmlFor = input.id = kind;
    verdict.id = `${kind}-verdict`;
    input.setAttribute("aria-describedby", verdict.id);
    input.onscroll = () => (sheet.style.translate = `0 ${-input.scrollTop}px`);
    input.oninput = () => {
      this.#changed(TYPING_MILLISECONDS);
      view.onInput(input.value);
    };
  }

  /** As JSON text, if it has been read since it changed and has no mistake of its own. */
  get spec() {
    return this.#answer?.spec;
  }

  set hidden(hidden) {
    this.#parts.root.hidden = hidden;
  }

  set text(text) {
    this.#parts.input.value = text;
    this.#parts.input.scrollTo(0, 0);
    this.#changed(0);
  }

  /** The spec as JSON text, or null if it has a mistake, which is then shown. */
  read(signal) {
    this.#stopReading();
    return this.#read(signal);
  }

  async #read(signal) {
    const text = this.#parts.input.value;
    const answer = await this.#answerFor(text, signal).catch((error) => {
      if (!(error instanceof Refusal)) throw error;
      return { spec: null, problem: { detail: error.message } };
    });
    if (text === this.#parts.input.value) this.#show((this.#answer = answer));
    return answer.spec;
  }

  /** A script means little without the cluster and the choices, so it is read only with them. */
  async #answerFor(text, signal) {
    if (this.#kind !== "verl") return ask(`page/specs/${this.#kind}`, signal, text);
    return text.trim() ? { spec: JSON.stringify(text) } : { problem: { detail: "paste the script that starts verl" } };
  }

  /** Shows a mistake that lies between this and the rest of the form. */
  async blame(field, detail, signal) {
    const { line } = await ask(`page/lines?${new URLSearchParams({ field })}`, signal, this.#parts.input.value);
    this.#show({ problem: { field, detail, line } });
  }

  /** Takes any blame back. */
  acquit(summary) {
    if (this.#answer) this.#show({ summary, ...this.#answer });
  }

  goToMistake() {
    const { input, mark, root } = this.#parts;
    input.focus({ preventScroll: true });
    root.scrollIntoView({ block: "nearest" });
    if (!this.#line) return;
    const lines = input.value.split("\n");
    const start = lines.slice(0, this.#line - 1).reduce((sum, line) => sum + line.length + 1, 0);
    const caret = start + Math.max(0, (lines[this.#line - 1] ?? "").search(/\S/));
    input.setSelectionRange(caret, caret);
    input.scrollTo(0, mark.offsetTop - input.clientHeight / 2);
  }

  #changed(delay) {
    const { input, numbers } = this.#parts;
    setText(numbers, input.value.split("\n").map((_, index) => index + 1).join("\n"));
    this.#stopReading();
    this.#answer = null;
    const signal = AbortSignal.any([this.#view.signal, this.#reading.signal]);
    const read = () => this.#read(signal).then(this.#view.onRead).catch((error) => signal.aborted || Promise.reject(error));
    this.#timer = setTimeout(read, delay);
  }

  #stopReading() {
    clearTimeout(this.#timer);
    this.#reading.abort();
    this.#reading = new AbortController();
  }

  #show({ summary, problem }) {
    const { input, mark, verdict } = this.#parts;
    this.#line = problem?.line;
    input.ariaInvalid = String(Boolean(problem));
    mark.hidden = !this.#line;
    mark.style.setProperty("--line", this.#line ?? 0);
    verdict.className = `verdict ${problem ? "bad" : summary ? "good" : ""}`;
    if (!problem) return setText(verdict, summary ?? "");
    const { field, detail, line, importable } = problem;
    if (importable) {
      const offer = element("button", { type: "button", class: "link" }, "Make a cluster of it");
      offer.onclick = () => this.#view.onImport(input.value);
      return verdict.replaceChildren("This is a tool's output. ", offer);
    }
    const jump = element("button", { type: "button", class: "link" }, `Line ${line}`);
    jump.onclick = () => this.goToMistake();
    const named = field && field !== `line ${line}`;
    const words = named ? [element("code", {}, field), `: ${detail}`] : [capital(detail)];
    verdict.replaceChildren(...(line ? [jump, " "] : []), ...words);
  }
}
