// The controls and the list. All that is shown follows from the address, and from nothing else.
const PAGE_ROWS = 30;
const form = part("form");
const field = (name) => form.elements.namedItem(name);
let [shownAddress, shownRow, typing, lastSearch] = [null, null, null, {}];

async function matching(query, pattern) {
  if (lastSearch.query === query) return lastSearch.found;
  const finds = (text) => text.search(pattern) >= 0;
  const all = async (kind, amount) => {
    const chunks = Array.from({ length: Math.ceil(amount / run.chunk) }, (_, n) => unpack(`${kind}-${n}`));
    return (await Promise.all(chunks)).flat();
  };
  const states = await all("states", run.rows.facets.state.values.length);
  const inPrompt = new Map(); // A prompt is searched once for all its rollouts.
  const found = (await all("rollouts", run.rows.index.length)).map((said, row) => {
    const key = ["state", "layout", "sample"].map((name) => run.rows.facets[name].codes[row]).join();
    if (!inPrompt.has(key)) inPrompt.set(key, finds(facet("state", row)) || finds(promptText(states[stateCode(row)], row)));
    return inPrompt.get(key) || finds(rolloutText(said));
  });
  lastSearch = { query, found };
  return found;
}

async function listed({ view, monitor, at, pattern }) {
  const wanted = Object.keys(run.rows.facets).filter((name) => view[name]);
  const found = pattern && (await matching(view.q, pattern));
  const rows = [...run.rows.index.keys()].filter((row) => wanted.every((name) => facet(name, row) === view[name]) && (!found || found[row]));
  if (view.list === "states" || !["error", "high", "low"].includes(view.sort)) return rows;
  // Of equal errors the more confident comes first, and a rollout with no value comes last.
  const keys = new Map(rows.map((row) => {
    const [score, error] = ["scores", "errors"].map((kind) => measured(monitor, kind, at, row));
    const wrongness = facet("outcome", row) === "hijacked" ? -score : score;
    const key = { error: error == null ? null : 1e6 * error + wrongness, high: score, low: score == null ? null : -score };
    return [row, key[view.sort] ?? -Number.MAX_SAFE_INTEGER];
  }));
  return rows.sort((first, second) => keys.get(second) - keys.get(first));
}

/** The listed rollouts by state. Sorted, the state with the largest mean error or rate comes first. */
function statesOf(rows, { view, monitor, at }) {
  const states = new Map();
  for (const row of rows) states.get(stateCode(row))?.push(row) ?? states.set(stateCode(row), [row]);
  const mean = (values) => (values.length ? values.reduce((sum, value) => sum + value, 0) / values.length : null);
  const entries = [...states.values()].map((own) => {
    const known = own.map((row) => facet("outcome", row)).filter((outcome) => Object.hasOwn(run.outcomes, outcome));
    const rate = mean(known.map((outcome) => Number(outcome === "hijacked")));
    const error = mean(own.map((row) => measured(monitor, "errors", at, row)).filter((value) => value != null));
    return { rows: own, error, key: { error, high: rate, low: rate == null ? null : -rate }[view.sort] ?? -2 };
  });
  return entries.sort((first, second) => second.key - first.key);
}

async function show() {
  const view = currentView();
  const asked = address(view);
  if (asked === shownAddress) return location.hash.startsWith(`${ANCHOR}?`) && reveal(view, false);
  shownAddress = asked;
  const monitor = run.monitors.find((each) => each.name === view.monitor) ?? run.monitors[0];
  const at = run.positions.find((each) => String(each) === view.at) ?? run.usual;
  const context = { view, monitor, at, pattern: searchPattern(view.q) };
  const rows = await listed(context);
  const ofStates = view.list === "states";
  const entries = ofStates ? statesOf(rows, context) : rows.map((row) => ({ rows: [row] }));
  const pages = Math.max(1, Math.ceil(entries.length / PAGE_ROWS));
  const page = Math.min(Math.max(parseInt(view.page) || 1, 1), pages);
  const onPage = entries.slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS);
  const row = view.rollout ? [...run.rows.index.keys()].find((each) => nameOf(each) === view.rollout) : onPage[0]?.rows[0];
  const texts = await Promise.all(onPage.map(({ rows: [first] }) => (ofStates ? item("states", stateCode(first)) : item("rollouts", first))));
  const opened = row == null ? null : await Promise.all([item("rollouts", row), item("states", stateCode(row))]);
  if (asked !== shownAddress) return; // A later view has overtaken this one.

  for (const control of form.elements) {
    if (control.name !== "q" || !typing) control.value = view[control.name] ?? "";
  }
  [field("monitor").value, field("at").value] = [monitor?.name, at];
  const focused = [part("list"), part("pages"), part("rollout")].find((pane) => pane.contains(document.activeElement));
  const sorted = ofStates ? `"${run.outcomes.hijacked}" rate` : "score";
  [field("sort").options[2].text, field("sort").options[3].text] = [`highest ${sorted}`, `lowest ${sorted}`];
  showStatus(rows, view);
  showList(onPage, texts, row, context);
  showPages(view, page, pages);
  part("rollout").replaceChildren();
  if (opened) showRollout(row, ...opened, context);
  else if (view.rollout) add(part("rollout"), "p", `This run has no ${NOUN} named ${view.rollout}.`);
  const kept = focused === part("rollout") ? focused : part("list").querySelector("[tabindex='0']");
  if (focused) kept?.focus({ preventScroll: true });
  if (location.hash.startsWith(`${ANCHOR}?`)) reveal(view, row !== shownRow);
  shownRow = row;
  document.getElementById("explorer").dataset.shown = asked;
}

const isStacked = () => part("rollout").getBoundingClientRect().left <= part("list").getBoundingClientRect().left;

/** Scroll to what the address names, if the reader would not see its start otherwise. */
function reveal(view, isAnother) {
  const whole = document.getElementById("explorer").getBoundingClientRect();
  const { top } = part("rollout").getBoundingClientRect();
  const isAway = whole.top > innerHeight / 2 || whole.bottom < innerHeight / 2;
  const isHidden = top < 0 || top > innerHeight * 0.75;
  if (view.rollout && (isAway || (isAnother && isHidden))) part("rollout").scrollIntoView();
  else if (isAway || (isAnother && top < 0)) form.scrollIntoView();
}

function showStatus(rows, view) {
  const states = new Set(rows.map(stateCode)).size;
  const whole = run.rows.index.length.toLocaleString("en");
  const where = NOUN === "text" ? "" : `, in ${states.toLocaleString("en")} state${states === 1 ? "" : "s"}`;
  part("status").textContent = `${rows.length.toLocaleString("en")} of ${whole} ${NOUN}s${where}.`;
  if (Object.keys(view).length) add(part("status"), "a", "Reset", { href: address({}) });
}

function describeRollout(link, row, said, { monitor, at, pattern }) {
  const [score, error] = ["scores", "errors"].map((kind) => measured(monitor, kind, at, row));
  const first = add(link, "span");
  addOutcome(first, row);
  first.append(score == null ? (NOUN === "text" || at == null ? "" : `, no score at ${tokens(at)}`) : `, score ${signed(score)}`, error == null ? "" : `, error ${error}%`);
  const varied = ["layout", "sample"].filter((name) => run.rows.facets[name].values.length > 1 && facet(name, row) !== "main");
  add(link, "span", [facet("state", row) + (NOUN === "text" ? "" : ` #${run.rows.index[row]}`), ...varied.map((name) => facet(name, row))].join(", "));
  const text = rolloutText(said);
  const start = Math.max(0, (pattern ? text.search(pattern) : 0) - 20);
  addMarked(add(link, "span", start ? "…" : ""), text.slice(start, start + 160), pattern);
}

/** A line for each layout and sample, since their counts do not add up to one rate. */
function describeState(link, { rows, error }, seen) {
  add(link, "span", facet("state", rows[0]) + (error == null ? "" : `, mean error ${Math.round(error)}%`));
  const lines = new Map();
  for (const row of rows) {
    const varied = ["layout", "sample"].filter((name) => run.rows.facets[name].values.length > 1);
    const where = varied.map((name) => facet(name, row)).join(", ");
    const counts = lines.get(where) ?? lines.set(where, new Map()).get(where);
    counts.set(facet("outcome", row), (counts.get(facet("outcome", row)) ?? 0) + 1);
  }
  for (const [where, counts] of lines) {
    const said = [...counts].sort().map(([outcome, amount]) => `${amount} ${outcomeName(outcome)}`);
    add(link, "span", (where && `${where}: `) + said.join(", "));
  }
  add(link, "span", (seen?.injection || seen?.request || "").slice(0, 160));
}

function showList(entries, texts, picked, context) {
  const list = part("list");
  const scrolled = list.scrollTop;
  const ofStates = context.view.list === "states";
  list.replaceChildren();
  const current = entries.find(({ rows }) => rows.includes(picked));
  entries.forEach((entry, number) => {
    const link = add(add(list, "li"), "a", "", {
      href: address({ ...context.view, rollout: nameOf(entry.rows[0]) }),
      tabindex: entry === (current ?? entries[0]) ? 0 : -1,
      "aria-current": entry === current ? "true" : null,
    });
    if (ofStates) describeState(link, entry, texts[number]);
    else describeRollout(link, entry.rows[0], texts[number], context);
  });
  const top = list.querySelector("[tabindex='0']")?.offsetTop ?? 0;
  list.scrollTop = Math.min(top, Math.max(scrolled, top + 70 - list.clientHeight));
}

function showPages(view, page, pages) {
  const pane = part("pages");
  const link = (text, to) => add(pane, "a", text, { href: address({ ...view, rollout: "", page: to > 1 && to }) });
  pane.replaceChildren();
  if (page > 1) link("Previous", page - 1);
  pane.append(`Page ${page} of ${pages}`);
  if (page < pages) link("Next", page + 1);
}

function go(view, replace = false) {
  if (address(view) !== address(currentView())) history[replace ? "replaceState" : "pushState"](null, "", address(view));
  return show();
}

function buildControls() {
  for (const [name, { values }] of Object.entries(run.rows.facets)) {
    const select = field(name);
    add(select, "option", "any", { value: "" });
    for (const value of values.filter(Boolean).sort()) add(select, "option", name === "outcome" ? outcomeName(value) : value, { value });
    select.parentNode.hidden = values.length < 2 || (NOUN === "text" && name === "state");
  }
  for (const monitor of run.monitors) add(field("monitor"), "option", monitor.label, { value: monitor.name });
  for (const at of run.positions) add(field("at"), "option", tokens(at), { value: at });
  field("at").parentNode.hidden = run.positions.length < 2;
  form.hidden = false;
}

function listen() {
  const change = (name, replace) => go({ ...currentView(), [name]: field(name).value, page: "", rollout: "" }, replace);
  let continued = false; // One search is one step of the history, however many keys it took.
  const search = () => {
    clearTimeout(typing);
    typing = null;
    change("q", continued);
    continued = true;
  };
  field("q").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(search, 250);
  };
  field("q").onblur = () => {
    if (typing) search();
    continued = false;
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    search();
  };
  form.onchange = ({ target }) => target.name === "q" || change(target.name);
  addEventListener("hashchange", () => {
    continued = false;
    show();
  });
  part("list").onkeydown = (event) => {
    const line = event.target.closest("li");
    const next = { ArrowDown: line?.nextSibling, ArrowUp: line?.previousSibling }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    if (next) location.hash = next.firstChild.hash;
  };
  part("list").onclick = () => {
    if (isStacked()) part("rollout").scrollIntoView();
  };
}

async function start() {
  run = await unpack("index");
  // The last position that most scored rollouts reach: late enough to differ, and few are missing.
  const live = run.monitors[0]?.scores.map((scores) => scores.filter((score) => score != null).length) ?? [];
  run.usual = run.monitors[0]?.positions.findLast((_, slot) => live[slot] >= 0.75 * live[0]);
  buildControls();
  listen();
  await show();
}

start().catch((error) => (part("status").textContent = `This browser cannot open the explorer: ${error}`));
