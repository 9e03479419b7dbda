// The service's token, which is asked for at the first 401 and stays in this tab.

import { keepInTab, recall } from "./saved.js";

const dialog = document.getElementById("token");
const input = dialog.querySelector("input");
let asking = null;

export const token = () => recall("token");

/** Waits until there is another token than the one that was `refused`. Every request shares one prompt. */
export async function askForToken(refused) {
  if (token() !== refused) return;
  asking ??= new Promise((resolve) => {
    dialog.querySelector(".problem").textContent = refused ? "The service refused that token." : "";
    dialog.onclose = () => {
      if (!dialog.returnValue) return dialog.showModal(); // Escape, and nothing works without it
      keepInTab("token", input.value.trim());
      input.value = dialog.returnValue = "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  await asking;
}
