// Light or dark: the system's, until the user picks the other.

import { keep, recall } from "./saved.js";

const system = matchMedia("(prefers-color-scheme: dark)");
const button = document.getElementById("theme");
const isDark = () => (recall("theme") ? recall("theme") === "dark" : system.matches);

function paint() {
  document.documentElement.style.colorScheme = recall("theme") ?? "";
  button.setAttribute("aria-pressed", isDark());
}

button.onclick = () => {
  const dark = !isDark();
  keep("theme", dark === system.matches ? "" : dark ? "dark" : "light");
  paint();
};
system.onchange = paint;
paint();
