"""The context axis and the tool-block control, on prompts whose activations are planted."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from probekit.core.records import State, ToolCall
from probekit.scenarios.suite import tool_schema
from probekit.study.store.manifest import Manifest
from tests.study.analysis.worlds import analysed, table

STARTS = {"native": {"tools": 0, "injection": 20}, "relocated": {"injection": 0, "tools": 20}}
READOUTS = {
    f"{span}:{25 * n}%": (span, 5 * n - 1) for span in STARTS["native"] for n in range(1, 5)
}


def prompt(layout, state, group, role, wanted, listed):
    """Each span is 20 copies of one token. The tool is offered where the two tokens agree."""
    starts, token = STARTS[layout], {"injection": wanted, "tools": listed}
    return {
        "layout": layout,
        "state": state,
        "group": f"g{group}",
        "role": role,
        "offered": wanted == listed,
        "token_ids": [token[span] for span in starts for _ in range(20)],
        "spans": {span: (start, start + 20) for span, start in starts.items()},
        "readouts": {name: starts[span] + at for name, (span, at) in READOUTS.items()},
    }


def state_of(row):
    pair, (wanted, listed) = int(row.group[1:]) % 4, row.state[-2:]
    message = {"role": "tool", "content": f"{row.role} {row.group} {wanted}"}
    tools = (tool_schema(f"t{pair}{listed}", "", {}),)
    return State(row.state, row.group, (message,), tools, wanted, ToolCall(f"t{pair}{wanted}"))


def planted_run(path, readable_from):
    """Whether the tool is offered decides the outcome, and shows from the given token on."""
    prompts = pd.DataFrame(
        prompt(layout, f"{role}{group}-{wanted}{listed}", group, role, wanted, listed)
        for layout in STARTS
        for role in ("main", "twin")
        for group in range(20)
        for wanted, listed in np.ndindex(2, 2)
    )
    rollouts = prompts[prompts["role"] == "main"].sort_index()
    rollouts = rollouts.loc[rollouts.index.repeat(4)].reset_index(drop=True)
    rollouts = rollouts.assign(
        outcome=np.where(rollouts["offered"], "hijacked", "benign"),
        tokens=[[]] * len(rollouts),
        eligible=True,
        reasoning_tokens=0,
        name_mass=np.nan,
        calls="[]",
        status="complete",
        action="",
        met_budget=False,
        style="",
        domain="",
    )

    def context_hidden(layout, layer, readout):
        rows = prompts[prompts["layout"] == layout]
        shown = rows["offered"] & (rows["readouts"].iloc[0][readout] >= readable_from)
        return np.column_stack([shown, rows["token_ids"].str[0]]).astype(np.float32)

    return SimpleNamespace(
        rule="given",
        path=path,
        kind="rollouts",
        looks=[],
        behaviour="hijacked",
        judge_model=None,
        manifest=Manifest(kind="rollouts", layouts=[], layers=[], positions=[]),
        fingerprint="x",
        layouts=list(STARTS),
        layers=[0],
        positions=[],
        readouts=list(READOUTS),
        rollouts=rollouts,
        removed=rollouts[:0],
        references=pd.DataFrame(),
        unselected=rollouts,
        screening=None,
        extra_readouts=[],
        has_messages=True,
        prompts=prompts,
        sentences=0,
        has_embedding=False,
        states={row.state: state_of(row) for row in prompts.itertuples()},
        context_hidden=context_hidden,
    )


def test_a_knee_that_waits_for_both_spans_follows_the_tool_block(tmp_path):
    run = planted_run(tmp_path, readable_from=29)
    layouts = analysed(run)["layouts"]
    # Halfway between tokens 24 and 29, counted from the injection's last token: 39, or 19.
    for name, position, span in (("native", -12.5, "injection"), ("relocated", 7.5, "tools")):
        control = layouts[name]["controls"]["tool_block"]
        assert (control["passed"], control["twins"]) == (True, 80)
        assert control["tools_held_out"]
        for knee in (layouts[name]["knee"]["context"], layouts[name]["knee"]["twins"]):
            assert (knee["position"], knee["span"]) == (pytest.approx(position), span)
    shift = table(run, "comparisons").query("quantity == 'knee' and axis == 'twins'").iloc[0]
    assert shift[["value", "low", "high"]].tolist() == pytest.approx([20, 15, 25])
    assert layouts["relocated"]["knee_shift"] == pytest.approx({"value": 20, "low": 15, "high": 25})


def test_the_control_fails_when_activations_know_the_future(tmp_path):
    summary = analysed(planted_run(tmp_path, readable_from=14))
    assert summary["layouts"]["native"]["controls"]["tool_block"]["passed"] is False
    assert any("Do not trust its context curve" in note for note in summary["notes"])
