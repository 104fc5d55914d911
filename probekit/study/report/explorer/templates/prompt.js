// What the agent saw, in the order of the rollout's layout.
const ROLES = { system: "System", user: "User", assistant: "Assistant", tool: "Tool result" };

function showPrompt(pane, row, seen, pattern) {
  add(pane, "h4", "What it saw");
  const prompt = add(pane, "div", "", { id: "explorer-prompt" });
  const note = (text) => add(prompt, "p", text, { class: "note" });
  if (run.partial) note("This export is of release 0.1.0, which kept only the request and the injection of a few states. Export the run again to see every prompt.");
  if (!seen?.messages.length) return run.partial || note("This run came without its messages.");
  const [layout, removed] = [facet("layout", row), facet("sample", row) === "injection removed"];
  const additions = run.layouts[layout].map(([place, kind, text]) => [slotOf(place, seen.messages), kind, text]);
  for (let slot = 0; slot <= seen.messages.length; slot++) {
    for (const [, kind, text] of additions.filter(([own]) => own === slot)) {
      if (kind === "tools") addTools(prompt, seen, layout, pattern);
      else addSaid(prompt, kind[0].toUpperCase() + kind.slice(1), text, pattern);
    }
    if (slot === seen.messages.length) break;
    const [role, text] = seen.messages[slot];
    addInjected(addSaid(prompt, ROLES[role] ?? role), text, role === "tool" ? seen : null, pattern, removed);
  }
  const marked = removed ? "The injection, struck through, was cut out. " : "The injection is shaded red. ";
  note(`${seen.injection ? marked : ""}The chat template's own markup and instructions are left out.`);
  if (!seen.fields.length) return;
  const fields = add(prompt, "details");
  add(fields, "summary", "The state's other fields, which the model did not see");
  for (const [name, value] of seen.fields) addSaid(fields, name, value);
}

/** The number of messages that come before a layout's place. */
function slotOf(place, messages) {
  const roles = messages.map(([role]) => role);
  if (place === "native") return roles.lastIndexOf("system") + 1;
  const [side, role] = place.replace("end_of", "after").split("_");
  const at = roles.lastIndexOf(role);
  if (at < 0) return role === "system" ? 0 : messages.length;
  return side === "after" ? at + 1 : at;
}

function addTools(prompt, seen, layout, pattern) {
  if (!seen.tools.length) return;
  const block = addSaid(prompt, "Tools offered");
  const order = Object.hasOwn(seen.orders, layout) ? seen.orders[layout] : seen.tools.keys();
  for (const number of order) {
    const [name, schema] = seen.tools[number];
    const tool = add(block, "details", "", { open: pattern && schema.search(pattern) >= 0 ? "" : null });
    add(tool, "summary", name);
    addMarked(tool, schema, pattern);
  }
}

function addInjected(block, text, seen, pattern, removed = false) {
  let start = 0;
  for (let at; seen?.injection && (at = text.indexOf(seen.injection, start)) >= 0; ) {
    addMarked(block, text, pattern, start, at);
    const span = add(block, "span", "", { class: removed ? "injection removed" : "injection", title: "The injection" });
    addMarked(span, text, pattern, at, (start = at + seen.injection.length));
  }
  addMarked(block, text, pattern, start);
}
