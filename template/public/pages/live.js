// Sorts the table of miners, and replaces the page's content whenever the dashboard has newer.
"use strict";

const REFRESH_MS = 3000;
let sorting = null; // the column, and 1 or -1
let shown = null; // the tag of the page as it was last fetched

function compare(one, other) {
  return Number(one) - Number(other) || one.localeCompare(other);
}

function sortMiners() {
  const table = document.getElementById("miners");
  if (!table || !sorting) return;
  const { column, way } = sorting;
  const key = (row) => row.cells[column].dataset.key;
  const body = table.tBodies[0];
  body.append(...[...body.rows].sort((one, other) => way * compare(key(one), key(other))));
  for (const heading of table.tHead.rows[0].cells) heading.removeAttribute("aria-sort");
  table.tHead.rows[0].cells[column].setAttribute("aria-sort", way > 0 ? "ascending" : "descending");
}

document.addEventListener("click", (event) => {
  const heading = event.target.closest("#miners th");
  if (!heading) return;
  const column = heading.cellIndex;
  sorting = { column, way: sorting?.column === column ? -sorting.way : -1 };
  sortMiners();
});

function replaceContent(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  const scrolled = [...document.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  document.querySelector("main").replaceWith(page.querySelector("main"));
  document.title = page.title;
  document.querySelectorAll(".scroll").forEach((box, at) => (box.scrollLeft = scrolled[at] ?? 0));
  sortMiners();
}

async function refresh() {
  const reply = await fetch(location.href);
  if (!reply.ok) throw new Error(reply.statusText);
  const tag = reply.headers.get("ETag");
  if (tag === null || tag !== shown) replaceContent(await reply.text());
  shown = tag;
}

async function keepFresh() {
  if (!document.hidden) {
    document.getElementById("offline").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepFresh, REFRESH_MS);
}

setTimeout(keepFresh, REFRESH_MS);
