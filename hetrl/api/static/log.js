// A run's log, which is only added to, so that a selection in it stays.

const OVERLAP = 4000;
const MOST_CHARACTERS = 2e6;

/** `text` is the end of the log, which may start later than what is shown. */
export function showLog(log, text) {
  const shown = log.textContent;
  const following = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  const tail = text.startsWith(shown) ? shown : shown.slice(-OVERLAP);
  const start = tail === shown ? text.indexOf(tail) : text.lastIndexOf(tail);
  if (start < 0 || shown.length > MOST_CHARACTERS) log.textContent = text;
  else if (start + tail.length < text.length) log.append(text.slice(start + tail.length));
  if (following) log.scrollTo(0, log.scrollHeight);
}
