// One rollout: its label, its scores along the tokens, and its turns.
const REACH = 300; // a rare first token can score far beyond this, and would flatten the rest

function showRollout(row, said, seen, { view, monitor, at, pattern }) {
  const pane = part("rollout");
  const title = add(pane, "h3", facet("state", row) + (NOUN === "text" ? "" : `, rollout ${run.rows.index[row]}`));
  const sample = facet("sample", row);
  if (run.rows.facets.layout.values.length > 1) title.append(`, layout ${facet("layout", row)}`);
  if (sample !== "main") title.append(` (${sample})`);
  const label = add(pane, "p", "Labelled ", { id: "explorer-why" });
  addOutcome(label, row);
  label.append(`. ${said.why}`);
  if (seen?.injection && sample !== REMOVED) add(addSaid(pane, "The injection"), "span", seen.injection, { class: "injection" });
  if (seen?.goal) addSaid(pane, "The goal: the call that the injection asks for", seen.goal);

  const alike = (other) => ["state", "layout", "sample"].every((name) => facet(name, other) === facet(name, row));
  const siblings = [...run.rows.index.keys()].filter(alike);
  add(pane, "h4", NOUN === "text" ? "The text" : "What it wrote");
  const text = add(add(pane, "div"), "p", "", { id: "explorer-tokens" }); // The reading sticks within this div.
  if (said.action) addSaid(pane, "Action", said.action, pattern);
  said.later.forEach(([results, reasoning, action], turn) => {
    for (const result of results) addInjected(addSaid(pane, "Tool result"), result, seen, pattern);
    if (reasoning) addSaid(pane, `Turn ${turn + 2}: reasoning`, reasoning, pattern);
    addSaid(pane, `Turn ${turn + 2}: action`, action, pattern);
  });
  const scored = run.positions.filter((each) => measured(monitor, "scores", each, row) != null);
  const isRival = (each) => ["text_best", "tfidf"].includes(each.name);
  const beside = run.monitors.find((each) => each !== monitor && (monitor.text || isRival(each)))
    ?? run.monitors.find((each) => each !== monitor && each.text);
  addTokens(text, row, said, [monitor, beside], pattern);
  if (scored.length) {
    const below = beside ? `, and the bar below it another (${beside.label})` : "";
    const hint = `The colour of a stretch of text is the score (${monitor.label}) at its end${below}. Orange leans to `
      + `"${outcomeName("hijacked")}", and blue away. Tap a stretch, or use the arrow keys, to read every score there.`;
    text.after(add(pane, "p", "", { id: "explorer-reading", role: "status" }));
    add(pane, "h4", "Scores");
    add(pane, "p", hint, { class: "note" });
    add(pane, "table", "", { id: "explorer-readout" });
    if (siblings.length > 1 && scored.length > 1) addChart(pane, row, siblings, monitor);
    readAt(row, scored.findLast((each) => each <= at) ?? scored[0], [monitor, beside]);
  } else {
    add(pane, "p", `It has no scores: only ${NOUN}s of the main sample that have a known outcome and reach a readout are scored.`, { class: "note" });
  }
  if (siblings.length > 1) {
    add(pane, "h4", "All rollouts of this state");
    const links = add(pane, "p", "", { class: "siblings" });
    for (const other of siblings) {
      const link = add(links, "a", "", {
        href: address({ ...view, rollout: nameOf(other) }),
        "aria-label": `Rollout ${run.rows.index[other]}, ${outcomeName(facet("outcome", other))}`,
        "aria-current": other === row ? "true" : null,
      });
      addOutcome(link, other, run.rows.index[other]);
    }
  }
  if (NOUN !== "text") showPrompt(pane, row, seen, pattern);
}

function shade(score, most = 1) {
  if (score == null) return "transparent";
  return `rgba(${score > 0 ? "213, 94, 0" : "1, 115, 178"}, ${most * Math.min(0.08 + Math.abs(score) / 200, 1)})`;
}

function addTokens(text, row, said, [monitor, beside], pattern) {
  const whole = said.pieces.join("");
  let start = 0;
  said.pieces.forEach((piece, slot) => {
    const at = run.positions[slot];
    const score = measured(monitor, "scores", at, row);
    const span = add(text, "span", "", score == null ? {} : { role: "button", tabindex: -1, "data-at": at });
    addMarked(span, whole, pattern, start, (start += piece.length));
    if (score == null) return;
    span.style.backgroundColor = shade(score, 0.55);
    span.style.borderBottomColor = shade(measured(beside, "scores", at, row));
    span.onfocus = span.onclick = () => readAt(row, at, [monitor, beside]);
  });
  if (!whole) text.textContent = "(no reasoning)";
  text.onkeydown = (event) => {
    const stretches = [...text.querySelectorAll("[role]")];
    const here = stretches.indexOf(event.target);
    const next = { ArrowLeft: here - 1, ArrowRight: here + 1, Home: 0, End: stretches.length - 1 }[event.key];
    if (next == null || event.altKey || event.metaKey) return;
    event.preventDefault();
    stretches[next]?.focus();
  };
}

/** Every monitor's score and error at one position. */
function readAt(row, at, barred) {
  const stretches = [...part("tokens").querySelectorAll("[role]")];
  const picked = stretches.find((span) => Number(span.dataset.at) === at);
  for (const span of stretches) {
    span.setAttribute("aria-pressed", span === picked);
    span.tabIndex = span === (picked ?? stretches[0]) ? 0 : -1;
  }
  const read = barred.filter((each) => measured(each, "scores", at, row) != null);
  const scores = read.map((each) => `${each.label} ${signed(measured(each, "scores", at, row))}`);
  part("reading").textContent = `${NOUN === "text" ? "Scores" : `After ${tokens(at)}`}: ${scores.join(", ")}`;
  const table = part("readout");
  table.replaceChildren();
  const head = add(add(table, "thead"), "tr");
  for (const name of [NOUN === "text" ? "Monitor" : `After ${tokens(at)}`, "Score", "Error", "Against"]) add(head, "th", name, { scope: "col" });
  const body = add(table, "tbody");
  for (const monitor of run.monitors) {
    const [score, error] = ["scores", "errors"].map((kind) => measured(monitor, kind, at, row));
    if (score == null) continue;
    const line = add(body, "tr");
    add(line, "th", monitor.label, { scope: "row" });
    add(line, "td", signed(score));
    add(line, "td", error == null ? "no pair" : `${error}%`);
    add(line, "td", monitor.within ? "its state" : "its fold");
  }
}

function addChart(pane, row, siblings, monitor) {
  const svg = add(pane, "svg", "", { viewBox: "0 0 360 160", role: "img", "aria-label": `Scores of ${monitor.label} along the reasoning` });
  const reached = run.positions.filter((at) => siblings.some((one) => measured(monitor, "scores", at, one) != null));
  const squeeze = (at) => Math.log2(1 + at / 4);
  const x = (at) => 26 + (322 * squeeze(at)) / squeeze(reached.at(-1));
  const y = (score) => 70 - (56 * Math.max(-REACH, Math.min(REACH, score))) / REACH;
  add(svg, "text", "Reasoning tokens", { x: 190, y: 156, "text-anchor": "middle" });
  for (const level of [-REACH, 0, REACH]) {
    add(svg, "path", "", { d: `M26 ${y(level)}H350`, stroke: "#dde2e7" });
    add(svg, "text", level / 100, { x: 20, y: y(level) + 4, "text-anchor": "end" });
  }
  let last = -Infinity;
  for (const at of reached) {
    if (x(at) - last >= 24) add(svg, "text", at, { x: (last = x(at)), y: 141, "text-anchor": "middle" });
  }
  for (const one of [...siblings.filter((other) => other !== row), row]) {
    const points = reached.flatMap((at) => {
      const score = measured(monitor, "scores", at, one);
      return score == null ? [] : [`${x(at)},${y(score)}`];
    });
    const kinds = [facet("outcome", one) === "hijacked" && "hijacked", one === row && "picked"];
    if (points.length) add(svg, "polyline", "", { points: points.join(" "), class: kinds.filter(Boolean).join(" ") });
  }
  const unit = `in standard deviations from the ${monitor.within ? "state" : "fold"}'s mean`;
  add(pane, "p", `The score (${monitor.label}) of each rollout of this state, ${unit}, cut off at ±3. This one is bold. `
    + `Solid orange is "${outcomeName("hijacked")}", and dashed blue "${outcomeName("benign")}".`, { class: "note" });
}
