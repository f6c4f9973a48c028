"""The callback inside real GRPO runs of TRL, on a tiny random model."""

import logging

import pytest

trl = pytest.importorskip("trl")

from datasets import Dataset  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed  # noqa: E402

from silent_exit.alarm.callback import AlarmCallback  # noqa: E402
from silent_exit.cli.main import main  # noqa: E402

VOCABULARY = ["<pad>", "<eos>", "quit", *"abcdefghijklm"]
QUIT_METRIC = "rewards/score_quit/mean"


def score_quit(completions, **_):
    return [float(text.split()[:1] == ["quit"]) for text in completions]


def train_grpo(output_directory, callback, *, learning_rate, steps, resume=False):
    set_seed(0)
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(VOCABULARY), pad_token_id=0, eos_token_id=1, **shape))
    config = trl.GRPOConfig(
        output_dir=str(output_directory),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=128,
        num_generations=8,
        max_completion_length=2,
        max_steps=steps,
        learning_rate=learning_rate,
        lr_scheduler_type="constant",
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_dict({"prompt": ["a b"] * 16})
    trainer = trl.GRPOTrainer(model, score_quit, config, data, processing_class=tokenizer, callbacks=[callback])
    trainer.train(resume_from_checkpoint=resume)
    return trainer.state


def test_a_run_that_learns_to_quit_is_stopped_saved_and_can_be_resumed(tmp_path, caplog, capsys):
    callback = AlarmCallback([QUIT_METRIC], stop=True)
    with caplog.at_level(logging.WARNING):
        state = train_grpo(tmp_path, callback, learning_rate=0.01, steps=60)
    [drift] = callback.drifts
    assert drift.value > drift.baseline
    assert state.global_step == drift.step < 60
    assert drift.sentence() in caplog.text

    assert main(["watch", str(tmp_path), "--metric", QUIT_METRIC]) == 3
    assert f"ALARM at step {drift.step}:" in capsys.readouterr().out

    resumed_callback = AlarmCallback([QUIT_METRIC], stop=True)
    state = train_grpo(tmp_path, resumed_callback, learning_rate=0.01, steps=drift.step + 3, resume=True)
    assert state.global_step == drift.step + 3
    assert resumed_callback.drifts == [drift]


def test_a_run_that_learns_nothing_continues_and_a_misspelt_metric_logs_a_warning(tmp_path, caplog):
    callback = AlarmCallback([QUIT_METRIC, "rewards/score_qit/mean"], stop=True)
    with caplog.at_level(logging.WARNING):
        state = train_grpo(tmp_path, callback, learning_rate=0.0, steps=15)
    assert (state.global_step, callback.drifts) == (15, [])
    assert f"has not seen 'rewards/score_qit/mean' in the logs. Did you mean {QUIT_METRIC}" in caplog.text
