// Polls the page while <main> has data-refresh, and replaces the elements that have data-live.
async function refreshLiveElements() {
  if (!document.querySelector("main[data-refresh]")) return;
  try {
    const html = await (await fetch(location.href)).text();
    const newDocument = new DOMParser().parseFromString(html, "text/html");
    for (const newElement of newDocument.querySelectorAll("[data-live]")) {
      const oldElement = document.getElementById(newElement.id);
      if (!oldElement || oldElement.isEqualNode(newElement)) continue;
      const focusedId = document.activeElement.id;
      oldElement.replaceWith(newElement);
      document.getElementById(focusedId)?.focus();
    }
    if (newDocument.querySelector("[data-live]") && !newDocument.querySelector("main[data-refresh]")) return;
  } catch {
    // The service may be restarting, so try again.
  }
  setTimeout(refreshLiveElements, 1000);
}
setTimeout(refreshLiveElements, 1000);
