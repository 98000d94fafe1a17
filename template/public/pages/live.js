// Keeps a page up to date without disturbing its reader, says how old it is, and sorts and filters the miners.
"use strict";

const REFRESH_MS = 3000;
const PATIENCE_MS = 10000;
const UNITS = [["days", 86400], ["h", 3600], ["min", 60], ["s", 1]];
let sorting = { column: 0, way: 1 };
let shownTag = null;
let seenAt = null; // when what is shown was current, by this browser's clock
let isOffline = false;

// --- The table of miners

function arrangeMiners(page) {
  const table = page.getElementById("miners");
  if (!table) return;
  const { column, way } = sorting;
  const key = (row) => row.cells[column].dataset.key;
  const compare = (one, other) => Number(one) - Number(other) || one.localeCompare(other);
  const wanted = (document.getElementById("find")?.value ?? "").trim().toLowerCase();
  const rows = [...table.tBodies[0].rows].sort((one, other) => way * compare(key(one), key(other)));
  const byUid = rows.find((row) => row.id === `miner-${wanted}`);
  for (const row of rows) row.hidden = byUid ? row !== byUid : !row.dataset.hotkey.toLowerCase().includes(wanted);
  table.tBodies[0].replaceChildren(...rows);
  page.getElementById("none-found").hidden = !wanted || rows.some((row) => !row.hidden);
  for (const heading of table.tHead.rows[0].cells) heading.removeAttribute("aria-sort");
  table.tHead.rows[0].cells[column].setAttribute("aria-sort", way > 0 ? "ascending" : "descending");
}

// The clipboard API needs TLS or loopback, and a dashboard may have neither.
function copy(button) {
  const give = (event) => {
    event.clipboardData.setData("text/plain", button.dataset.copy);
    event.preventDefault();
    button.textContent = "copied";
    setTimeout(() => (button.textContent = "copy"), 1500);
  };
  document.addEventListener("copy", give, { once: true });
  document.execCommand("copy");
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset?.copy) copy(target);
  const column = target.closest("#miners th")?.cellIndex;
  if (column === undefined) return;
  sorting = { column, way: sorting.column === column ? -sorting.way : -1 };
  arrangeMiners(document);
});
document.addEventListener("input", () => arrangeMiners(document));
document.addEventListener("keydown", ({ key, target }) => {
  if (key !== "Enter" || target.id !== "find") return;
  const found = document.querySelectorAll("#miners tbody tr:not([hidden]) a");
  if (found.length === 1) found[0].click();
});

// --- Refreshing. Only what differs is changed, so scroll, focus and selection stay.

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const kinds = Map.groupBy(old.childNodes, (node) => node.id || node.nodeName);
  const children = [...fresh.childNodes].map((node) => {
    const match = kinds.get(node.id || node.nodeName)?.shift();
    if (match) patch(match, node);
    return match ?? node;
  });
  for (const unmatched of [...kinds.values()].flat()) unmatched.remove();
  let place = old.firstChild;
  for (const child of children) {
    if (child === place) place = place.nextSibling;
    else old.insertBefore(child, place);
  }
}

function show(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  const focused = document.activeElement;
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = getSelection();
  arrangeMiners(page);
  patch(document.getElementById("page"), page.getElementById("page"));
  document.title = page.title;
  // A row that has moved has lost both.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  if (!isCollapsed && anchorNode.isConnected && focusNode.isConnected) {
    const within = (node, offset) => [node, Math.min(offset, node.length ?? node.childNodes.length)];
    getSelection().setBaseAndExtent(...within(anchorNode, anchorOffset), ...within(focusNode, focusOffset));
  }
  document.dispatchEvent(new Event("refreshed"));
}

function showAge() {
  const { stale, staleAfter } = document.getElementById("page").dataset;
  const age = seenAt === null ? null : Math.max(0, Date.now() - seenAt) / 1000;
  document.body.classList.toggle("offline", isOffline);
  document.body.classList.toggle("stale", isOffline || Boolean(stale) || age > Number(staleAfter));
  if (age === null) return;
  const [unit, length] = UNITS.find(([, seconds]) => age >= 2 * seconds) ?? UNITS.at(-1);
  for (const time of document.querySelectorAll(".age")) time.textContent = `${Math.round(age / length)} ${unit} ago`;
}

async function refresh() {
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  const tag = reply.headers.get("ETag");
  if (!reply.ok && reply.status !== 404) throw new Error(reply.statusText);
  if (tag === null || tag !== shownTag) show(await reply.text());
  shownTag = tag;
  const age = reply.headers.get("X-Seconds-Old");
  if (age !== null) seenAt = Date.now() - 1000 * Number(age);
}

async function keepFresh() {
  if (!document.hidden) isOffline = await refresh().then(() => false, () => true);
  showAge();
  setTimeout(keepFresh, REFRESH_MS);
}

keepFresh();
setInterval(showAge, 1000);
