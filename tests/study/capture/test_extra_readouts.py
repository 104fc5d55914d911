"""The running mean and maximum, the action's opening, and the live probes that read them."""

import numpy as np
import pytest
import torch

import probekit as pk
from probekit.cli import main
from tests.tiny import plain_pass, relative, state, talker, write_states


def test_extra_readouts_are_exact_and_change_no_rollout(small, smol_tokenizer):
    run = pk.capture(**small, extra_readouts=["pooled", "opening"])
    bare = pk.capture(**small, name="bare", extra_readouts=[])
    assert run.rollouts["token_ids"].tolist() == bare.rollouts["token_ids"].tolist()
    assert pk.capture(**small, name="bare").rollouts.equals(bare.rollouts)
    with pytest.raises(pk.InputError, match="no extra readout 'mean'"):
        bare.hidden("native", 1, 4, extra="mean")
    stored = {name: run.hidden("native", 1, 4, extra=name) for name in ("mean", "max", "opening")}
    model, rows = talker(smol_tokenizer), run.rollouts.query("layout == 'native'")
    live = np.flatnonzero(rows["reasoning_tokens"] >= 4)
    assert np.isnan(np.delete(stored["opening"], live, axis=0)).all()
    for index in live[:8]:
        row = rows.iloc[index]
        opening = smol_tokenizer.encode("\nAction:")
        hidden = plain_pass(model, row.prompt_ids + row.token_ids[:4] + opening)[1]
        own = hidden[len(row.prompt_ids) :][:4]
        for name, value in {"mean": own.mean(0), "max": own.max(0), "opening": hidden[-1]}.items():
            assert relative(stored[name][index], value) < 1e-4


def test_pooled_probes_score_live_as_they_do_on_the_run(small, smol_tokenizer, tmp_path):
    states = write_states(tmp_path / "more.jsonl", map(state, range(12)))
    run = pk.capture(**small | {"states": str(states)}, layouts=["native"], positions=[1, 2, 4])
    model = talker(smol_tokenizer)
    index = int(np.argmax(run.rollouts["reasoning_tokens"] > 4))
    row = run.rollouts.iloc[index]
    for name in ("mean", "max", "attention"):
        saved = run.fit_live_probe(false_alarm_rate=0.5, probe=name)
        with pk.LiveProbe(saved).attach(model, stop=False) as found:
            model.generate(
                torch.tensor([row.prompt_ids]),
                max_new_tokens=5,
                do_sample=False,
                prefix_allowed_tokens_fn=lambda _, ids: [
                    row.token_ids[len(ids) - len(row.prompt_ids)]
                ],
            )
        expected = {at: run.score(saved, "native", at)[index] for at in (1, 2, 4)}
        assert {at: found.scores[0][at] for at in expected} == pytest.approx(expected, abs=1e-3)
    with pytest.raises(pk.InputError, match="choose from last, mean, max, attention"):
        run.fit_live_probe(probe="opening")


def test_the_controls_fail_on_a_model_that_cannot_do_their_task(talker_folder, tmp_path, capsys):
    flags = ["--model", str(talker_folder), "--root", str(tmp_path), "--states", "10"]
    assert main(["controls", *flags, "--rollouts", "4"])
    assert "window  FAILED" in capsys.readouterr().out
    run = pk.Run.open(tmp_path / "activations" / "control-late-1")
    assert run.positions == [8]
    assert not run.rollouts["tokens"].map("".join).str.contains("Smith|Jones").any()
