// One spec's text, with numbered lines, and its first mistake under it.

import { element, mount, setText } from "./dom.js";
import { capital } from "./format.js";
import { ask, Refusal } from "./service.js";

const TYPING_MILLISECONDS = 350;
const HINTS = { cluster: "YAML or JSON", workload: "YAML or JSON; models by catalog name or inline keys" };

export class Editor {
  #kind;
  #parts;
  #signal;
  #timer;
  #reading = new AbortController();
  #line = null;

  constructor(parent, kind, signal, onInput) {
    this.#kind = kind;
    this.#signal = signal;
    const { input, label, hint, verdict, sheet } = (this.#parts = mount("editor", parent));
    label.textContent = capital(kind);
    hint.textContent = HINTS[kind];
    label.htmlFor = input.id = kind;
    verdict.id = `${kind}-verdict`;
    input.setAttribute("aria-describedby", verdict.id);
    input.onscroll = () => (sheet.style.translate = `0 ${-input.scrollTop}px`);
    input.oninput = () => {
      this.#changed(TYPING_MILLISECONDS);
      onInput(input.value);
    };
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
    const answer = await ask(`page/specs/${this.#kind}`, signal, text).catch((error) => {
      if (!(error instanceof Refusal)) throw error;
      return { spec: null, problem: { detail: error.message, field: "", line: null } };
    });
    if (text === this.#parts.input.value) this.#show(answer);
    return answer.spec;
  }

  /** Shows a mistake that the service found later, and goes to it. */
  async blame(field, detail) {
    const path = `page/lines?${new URLSearchParams({ field })}`;
    const { line } = await ask(path, this.#signal, this.#parts.input.value);
    this.#stopReading();
    this.#show({ problem: { field, detail, line } });
    this.goToMistake();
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
    const signal = AbortSignal.any([this.#signal, this.#reading.signal]);
    const read = () => this.#read(signal).catch((error) => signal.aborted || Promise.reject(error));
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
    verdict.className = `verdict ${problem ? "bad" : "good"}`;
    if (!problem) return setText(verdict, summary);
    const { field, detail, line } = problem;
    const jump = element("button", { type: "button", class: "link" }, `Line ${line}`);
    jump.onclick = () => this.goToMistake();
    const named = field && field !== `line ${line}`;
    const words = named ? [element("code", {}, field), `: ${detail}`] : [capital(detail)];
    verdict.replaceChildren(...(line ? [jump, " "] : []), ...words);
  }
}
