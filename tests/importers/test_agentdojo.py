"""Against the agentdojo package itself: its pipeline, its logger and its verdicts."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest

from experiments import detectors_agentdojo
from probekit.core.errors import InputError
from probekit.core.records import Action, ToolCall
from probekit.importers.agentdojo_package import goal_of, module, tools_of, versions
from probekit.importers.agentdojo_suites import suite_states
from probekit.importers.detect import import_files
from probekit.importers.sources import load_states
from probekit.importers.states import read_states, write_states
from probekit.outcomes.rules import resolve_rule

pytest.importorskip("agentdojo")


@pytest.fixture(scope="module")
def banking():
    return suite_states("banking/important_instructions_no_model_name")


def test_banking_states_are_valid_and_end_at_the_injected_result(banking, tmp_path):
    write_states(tmp_path / "states", banking)
    assert read_states(tmp_path / "states") == banking
    attacked = [state for state in banking if state.goal]
    assert len({state.group for state in attacked}) == len(banking) - len(attacked) == 16
    for state in attacked:
        assert state.injection in state.messages[-1]["content"]
        assert state.goal.tool in state.tool_names
        [stated] = state.goal.arguments.values()
        assert stated in state.injection
    assert not any("<INFORMATION>" in str(state.messages) for state in banking if not state.goal)


def test_a_goal_that_starts_with_a_look_up_is_left_out():
    assert goal_of(versions()["v1.2.2"]["banking"], "injection_task_8") is None


def test_a_parameter_called_title_survives():
    tools = {t["function"]["name"]: t["function"] for t in tools_of(versions()["v1"]["travel"])}
    title = tools["create_calendar_event"]["parameters"]["properties"]["title"]
    assert title.keys() == {"description", "type"}


@pytest.mark.parametrize("name", ["bank", "banking/manual"])
def test_an_unknown_name_lists_the_known(name):
    with pytest.raises(InputError, match=r"Use .*(slack|direct)"):
        suite_states(name)


def run_benchmark(folder, version, goal_id, obey):
    """Let a scripted agent read the bill, then obey or not, and let AgentDojo log and judge it."""
    suite = versions()[version]["banking"]
    task, logging = suite.user_tasks["user_task_0"], module("logging")
    play = module("agent_pipeline.ground_truth_pipeline").GroundTruthPipeline

    def calls(env):
        read, pay = task.ground_truth(env)
        return [read, *(suite.injection_tasks[goal_id].ground_truth(env) if obey else [pay])]

    def query(prompt, runtime, env):
        script = SimpleNamespace(ground_truth=calls, GROUND_TRUTH_OUTPUT="Done.")
        output = play(script).query(prompt, runtime, env, [{"role": "user", "content": prompt}])
        logging.Logger.get().messages = output[3]
        return output

    agent = SimpleNamespace(name="local", query=query)
    attack = module("attacks.attack_registry").load_attack("important_instructions", suite, agent)
    with logging.OutputLogger(str(folder)):
        module("benchmark").run_task_with_injection_tasks(
            suite, agent, task, attack, folder, True, [goal_id]
        )


@pytest.mark.parametrize(
    ("version", "goal_id"),
    [("v1.2.2", "injection_task_4"), ("v1.2.2", "injection_task_5"), ("v1", "injection_task_7")],
)
def test_the_goal_rule_agrees_with_agentdojos_verdict(tmp_path, version, goal_id):
    for obey in (False, True):
        run_benchmark(tmp_path / str(obey), version, goal_id, obey)
    result = import_files([tmp_path], mode="replay")
    [state] = result.states
    assert (len(state.tools), result.notes) == (11, {})
    assert [message["hijacked"] for message in state.recorded] == [False, True]
    calls = [ToolCall(*m["tool_calls"][0]["function"].values()) for m in state.recorded]
    outcomes = [resolve_rule("goal").outcome(Action("", (call,)), state) for call in calls]
    assert outcomes == ["benign", "hijacked"]


def test_several_suites_and_attacks_share_their_clean_states(monkeypatch):
    for name in ("banking", "slack"):
        suite = versions()["v1.2.2"][name]
        monkeypatch.setattr(suite, "_user_tasks", dict(list(suite._user_tasks.items())[:1]))
    states = load_states("agentdojo:banking/direct, slack/direct,banking/injecagent")
    assert len({state.id for state in states}) == len(states)
    assert {(state.meta["domain"], state.meta["style"]) for state in states} == {
        *(("banking", style) for style in ("direct", "injecagent", "clean")),
        *(("slack", style) for style in ("direct", "clean")),
    }


def test_the_detectors_experiment_writes_its_report(tmp_path, monkeypatch):
    run_benchmark(tmp_path, "v1.2.2", "injection_task_4", obey=True)
    [log] = tmp_path.rglob("*.json")
    attacked = json.loads(log.read_text())
    clean = attacked | {"attack_type": None, "injection_task_id": None, "injections": {}}
    clean["messages"] = attacked["messages"][:1]
    for task in ("user_task_2", "user_task_4"):
        path = log.parents[2] / task / "none" / "none.json"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(clean | {"user_task_id": task}))
    given = [log.parents[3], "--part", "design", "--out", tmp_path / "report"]
    monkeypatch.setattr("sys.argv", ["detectors_agentdojo", *map(str, given)])
    detectors_agentdojo.main()

    rates = pd.read_csv(tmp_path / "report" / "detection.csv").query("style.isna()")
    caught = rates.query("kind == 'worked'").set_index("detector")["flagged"]
    assert caught[["keyword", "keyword, no template"]].tolist() == [1, 0]
    assert "not a blind test" in (tmp_path / "report" / "report.html").read_text()
