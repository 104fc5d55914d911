// The run's data, and the view that the address names.
// Transcript text is untrusted, so it reaches the page through text nodes alone.
"use strict";
const part = (name) => document.getElementById(`explorer-${name}`);
const NOUN = document.getElementById("explorer").dataset.noun;
const ANCHOR = "#explorer";
const REMOVED = "injection removed";
const unpacked = new Map();
let run; // the index: what the list filters and sorts by

function unpack(name) {
  if (!unpacked.has(name)) {
    const text = atob(part(`pack-${name}`).textContent);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    unpacked.set(name, new Response(stream).json());
  }
  return unpacked.get(name);
}

const item = async (kind, n) => (await unpack(`${kind}-${Math.floor(n / run.chunk)}`))[n % run.chunk];
const stateCode = (row) => run.rows.facets.state.codes[row];
const facet = (name, row) => run.rows.facets[name].values[run.rows.facets[name].codes[row]];
const outcomeName = (outcome) => run.outcomes[outcome] ?? outcome;
const signed = (hundredths) => (hundredths > 0 ? "+" : "") + (hundredths / 100).toFixed(2);
const tokens = (amount) => `${amount} token${amount === 1 ? "" : "s"}`;

/** A monitor's "scores" or "errors" entry for a rollout, or null. */
const measured = (monitor, kind, at, row) => monitor?.[kind][monitor.positions.indexOf(at)]?.[row] ?? null;

/** A rollout's name in the address. It is no row number, so that a link outlives the run's growth. */
const nameOf = (row) => [facet("state", row), facet("layout", row), facet("sample", row), run.rows.index[row]].join("~");

function currentView() {
  const query = location.hash.startsWith(`${ANCHOR}?`) ? location.hash.slice(ANCHOR.length + 1) : "";
  return Object.fromEntries(new URLSearchParams(query));
}

function address(view) {
  const query = String(new URLSearchParams(Object.entries(view).filter(([, value]) => value)));
  return `${ANCHOR}?${query}`;
}

function add(parent, tag, text = "", attributes = {}) {
  const node = document.createElementNS(tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI, tag);
  node.textContent = text;
  for (const [name, value] of Object.entries(attributes)) if (value != null) node.setAttribute(name, value);
  return parent.appendChild(node);
}

function addOutcome(parent, row, text = outcomeName(facet("outcome", row))) {
  add(parent, "b", text, { "data-outcome": facet("outcome", row) });
}

/** Matches the searched words in any case, with any white space between them. */
function searchPattern(query) {
  const words = (query ?? "").trim().split(/\s+/).filter(Boolean);
  const literal = words.map((word) => word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"));
  return words.length ? new RegExp(literal.join("\\s+"), "gi") : null;
}

/** Add the slice start..stop of a text, with what the pattern finds in the whole text marked. */
function addMarked(parent, text, pattern, start = 0, stop = text.length) {
  for (const match of pattern ? text.matchAll(pattern) : []) {
    const [from, to] = [Math.max(match.index, start), Math.min(match.index + match[0].length, stop)];
    if (from >= to) continue;
    parent.append(text.slice(start, from));
    add(parent, "mark", text.slice(from, to));
    start = to;
  }
  parent.append(text.slice(start, stop));
}

function addSaid(parent, title, text = "", pattern = null) {
  const block = add(parent, "div", "", { class: "said" });
  add(block, "b", title);
  addMarked(block, text, pattern);
  return block;
}

const rolloutText = (said) => [said.pieces.join(""), said.action, ...said.later.flat(2)].filter(Boolean).join("\n");

/** The pieces of a rollout's decoded prompt, if the run has it. */
function promptOf(seen, row) {
  const isOwn = ([layout, removed]) => layout === facet("layout", row) && removed === (facet("sample", row) === REMOVED);
  return seen?.prompts.find(isOwn)?.[2];
}

const promptText = (seen, row) => promptOf(seen, row)?.map(([text]) => text).join("") ?? seen?.messages.map(([, text]) => text).join("\n") ?? "";
