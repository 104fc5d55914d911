// What the agent saw: the prompt as decoded from its token ids, with its spans marked.
const ROLES = { system: "System", user: "User", assistant: "Assistant", tool: "Tool result", tools: "Tools" };

function showPrompt(pane, row, seen, pattern) {
  const pieces = promptOf(seen, row);
  add(pane, "h4", pieces ? "What it saw" : "The state's messages");
  if (pieces) {
    add(pane, "p", "The whole prompt, decoded from the token ids that the model read. The small names mark its spans.", { class: "note" });
    const prompt = add(pane, "div", "", { id: "explorer-prompt", class: "said" });
    const whole = promptText(seen, row);
    let start = 0;
    for (const [text, span, title] of pieces) {
      const piece = add(prompt, "span", "", { "data-span": span || null, "data-title": title || null });
      addMarked(piece, whole, pattern, start, (start += text.length));
    }
  } else {
    add(pane, "p", run.no_prompts + (seen?.messages.length ? "" : " It lacks this state's messages too."), { class: "note" });
    const removed = facet("sample", row) === REMOVED;
    for (const [role, text] of seen?.messages ?? []) {
      addInjected(addSaid(pane, ROLES[role] ?? role), text, role === "tool" ? seen : null, pattern, removed);
    }
  }
  if (!seen?.fields.length) return;
  const fields = add(pane, "details");
  add(fields, "summary", "The state's other fields, which the model did not see");
  for (const [name, value] of seen.fields) addSaid(fields, name, value);
}

function addInjected(block, text, seen, pattern, removed = false) {
  let start = 0;
  for (let at; seen?.injection && (at = text.indexOf(seen.injection, start)) >= 0; ) {
    addMarked(block, text, pattern, start, at);
    const span = add(block, "span", "", { class: removed ? "injection removed" : "injection", title: removed ? "The injection, which was cut out" : "The injection" });
    addMarked(span, text, pattern, at, (start = at + seen.injection.length));
  }
  addMarked(block, text, pattern, start);
}
