"""The notebook that reads a probe, on a tiny model."""

import probekit as pk
from tests import tiny
from tests.notebooks import code_lines, run_notebook


def test_it_goes_from_a_function_to_a_verdict_a_trace_tokens_and_steering(tmp_path, smol_tokenizer):
    assert len(code_lines("read-a-probe")) <= 30
    for part in (tiny.guesser(smol_tokenizer), smol_tokenizer):
        part.save_pretrained(tmp_path / "model")
    smaller = {
        '"HuggingFaceTB/SmolLM2-135M-Instruct"': '"model"',
        '"dog" in action.text': '"1" in action.text',
        "names.split()": "names.split()[:6]",
        "[2, 4, 6, 8, 10, 12]": '[2, 4], "layers": [2], "dtype": "float32"',
        'monitors=["tfidf"]': 'monitors=["keyword"], folds=3, c_grid=[0.1], check_labels=False',
        "rollouts=6": "rollouts=2",
    }
    _, verdict, *cells = run_notebook("read-a-probe", tmp_path, smaller)
    passages, trace, tokens, effects = (cell.outputs[-1].data for cell in cells)
    assert verdict.outputs[-1].text.startswith("inconclusive")
    assert "passage" in passages["text/plain"] and "rgba(" in trace["text/html"]
    assert "promoted" in tokens["text/plain"] and "remove" in effects["text/plain"]
    assert pk.load_probe(tmp_path / "pets-probe").kind == "probe_best"
    assert (tmp_path / "activations/pets/results/steering.json").exists()
