// Asks the service, and waits out whatever will pass: a full queue, a restart, a missing token.

import { setText } from "./dom.js";
import { sentence } from "./format.js";
import { askForToken, token } from "./token.js";

const PASSING = [408, 429, 502, 503, 504];
const LONGEST_WAIT_SECONDS = 5;
const AWAY = "The service is not answering. The page keeps trying, and jobs and runs carry on once it is back.";
const delays = new Map();

/** A problem document, with a message for people. */
export class Refusal extends Error {
  constructor({ status, detail, field = "" }, requestId = null) {
    // Bad input begins with its field, which a capital would misspell.
    super((field ? detail : sentence(detail)) + (status === 500 && requestId ? ` The id is ${requestId}.` : ""));
    Object.assign(this, { status, detail, field });
  }
}

/** Any request here is safe to repeat. `signal` ends the tries, but not one that is on its way. */
async function send(path, { signal, headers, read = "json", ...request }) {
  const asker = Symbol();
  try {
    for (let tries = 0; ; tries++) {
      signal?.throwIfAborted();
      const given = token();
      const all = { ...headers, ...(given && { Authorization: `Bearer ${given}` }) };
      const { reply, body } = await attempt(path, { ...request, headers: all }, read);
      if (reply?.ok) return body;
      if (reply?.status === 401) {
        showDelay(asker, null);
        await askForToken(given);
        continue;
      }
      if (reply && (!PASSING.includes(reply.status) || body.type === "urn:hetrl:no-ray")) {
        throw new Refusal(body, reply.headers.get("X-Request-Id"));
      }
      const wait = Number(reply?.headers.get("Retry-After")) || Math.min(2 ** tries / 2, LONGEST_WAIT_SECONDS);
      const busy = `The service is busy: ${body?.detail.split(";")[0]}. The page tries again in ${wait} s.`;
      showDelay(asker, reply?.status === 429 ? busy : AWAY);
      await pause(wait, signal);
    }
  } finally {
    showDelay(asker, null);
  }
}

/** With no `reply` if the connection failed. A proxy's refusal may be no problem document. */
async function attempt(path, request, read) {
  try {
    const reply = await fetch(path, request);
    if (reply.ok) return { reply, body: await reply[read]() };
    const usual = { status: reply.status, detail: `the service answered with HTTP ${reply.status}` };
    return { reply, body: { ...usual, ...(await reply.json().catch(() => null)) } };
  } catch {
    return {};
  }
}

function showDelay(asker, reason) {
  reason ? delays.set(asker, reason) : delays.delete(asker);
  // A dialog has a place of its own, since it covers the page's.
  for (const place of document.querySelectorAll(".delay")) setText(place, [...delays.values()][0] ?? "");
}

export function pause(seconds, signal) {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, signal?.aborted ? 0 : seconds * 1000);
    signal?.addEventListener("abort", end);
  });
}

/** Asks for something that changes nothing, so an answer that comes after `signal` is dropped. */
export async function ask(path, signal, body) {
  const answer = await send(path, { signal, body, method: body === undefined ? "GET" : "POST" });
  signal?.throwIfAborted();
  return answer;
}

/** Starts a job or a run, once however many tries it takes. */
export function start(path, body, signal) {
  // randomUUID is missing where the page comes by plain HTTP.
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "Content-Type": "application/json", "Idempotency-Key": key, Prefer: "respond-async" };
  return send(path, { method: "POST", headers, body, signal });
}

export const cancel = (path) => send(path, { method: "DELETE" });
export const remove = (path) => send(path, { method: "DELETE", read: "text" });

/** A plain link could not carry the token. */
export async function download(path, name) {
  save(await send(path, { read: "blob" }), name);
}

export function save(blob, name) {
  const url = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** Does `work`, and puts any refusal into `place`. */
export async function explaining(place, work) {
  place.textContent = "";
  try {
    await work();
  } catch (error) {
    if (error instanceof Refusal) place.textContent = error.message;
    else if (error.name !== "AbortError") throw error;
  }
}
