// A small line chart. Its labels are HTML, so that they keep their size at any width.

import { element, shape } from "./dom.js";
import { count, figure } from "./format.js";

const MOST_POINTS = 400;

/** Of `points`, each [step, value]. `level` is a labelled value that is drawn across it. */
export function curve(name, points, level = null) {
  if (!points.length) return element("p", { class: "curve blank hint" }, "Nothing measured yet");
  const drawn = thinned(points);
  const values = [...drawn.map(([, value]) => value), level?.value ?? 0];
  const [low, high, tick] = range(Math.min(0, ...values), Math.max(0, ...values));
  const [[first, earliest], [last, latest]] = [points[0], points.at(-1)];
  const x = (step) => (last > first ? (100 * (step - first)) / (last - first) : 100);
  const y = (value) => (100 * (high - value)) / (high - low);
  const at = (kind, value, ...words) => element("span", { class: kind, style: `top:${y(value)}%` }, ...words);

  const ticks = Array.from({ length: Math.round((high - low) / tick) + 1 }, (_, index) => low + index * tick);
  const line = shape("polyline", { points: drawn.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") });
  const plot = element(
    "div",
    { class: "plot" },
    ...ticks.map((value) => at("tick", value, element("span", {}, String(Number(value.toPrecision(6)))))),
    shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, line),
    ...(level ? [at("level", level.value)] : []),
    at("dot", drawn.at(-1)[1]),
  );
  const axis = element(
    "p",
    {},
    element("span", {}, last > first ? `step ${count(first)}` : ""),
    ...(level ? [element("span", { class: "legend" }, level.label)] : []),
    element("span", {}, `step ${count(last)}`),
  );
  const size = Math.ceil(points.length / MOST_POINTS);
  const note = size > 1 ? element("p", {}, `Each point is the mean of ${count(size)} steps.`) : "";
  const label = `${name}: ${figure(earliest)} at step ${first}, and ${figure(latest)} at step ${last}`;
  return element("div", { class: "curve", role: "img", "aria-label": label }, plot, axis, note);
}

/** The means of equal stretches, where there are more points than can be seen. */
function thinned(points) {
  const size = Math.ceil(points.length / MOST_POINTS);
  return Array.from({ length: Math.ceil(points.length / size) }, (_, index) => {
    const stretch = points.slice(index * size, (index + 1) * size);
    return [stretch.at(-1)[0], stretch.reduce((sum, [, value]) => sum + value / stretch.length, 0)];
  });
}

/** Round ends that hold both values, and the round distance between ticks. */
function range(low, high) {
  const span = high - low || 1;
  const power = 10 ** Math.floor(Math.log10(span / 4));
  const tick = power * [1, 2, 5, 10].find((times) => times * power * 5 >= span);
  return [Math.floor(low / tick) * tick, Math.ceil((low + span) / tick) * tick, tick];
}
