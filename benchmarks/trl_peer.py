"""TRL's GRPO trainer on the work of a finished run of ours. It prints its steps' times as JSON."""

import itertools
import json
import sys
import tempfile
import time

import datasets
import peft
import torch
import transformers
import trl

from actors.rollout.requests import build_training_requests
from learner.model.files import get_model_directory
from learner.weights import resolve_adapter_directory
from silent_exit.environment.contract import Environment
from silent_exit.episodes import to_chat_messages
from silent_exit.records.run import read_manifest
from silent_exit.records.storage import Location


def main(run: str, steps: int, micro_batch: int) -> None:
    config = read_manifest(Location.of(run)).config
    directory = get_model_directory(config.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=getattr(torch, config.dtype))
    model = peft.PeftModel.from_pretrained(
        model, resolve_adapter_directory(config.adapter or run).path, is_trainable=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    seeds = [request.env_seed for step in range(steps) for request in build_training_requests(config, step)]
    rows = [{"prompt": to_chat_messages([Environment(config.env).reset(seed)]), "seed": seed} for seed in seeds]
    lengths, timestamps = [], []

    def compute_rewards(completions, completion_ids, seed, **_):
        lengths.append(sum(map(len, completion_ids)))
        envs = [Environment(config.env) for _ in seed]
        for env, document in zip(envs, seed, strict=True):
            env.reset(document)
        return [env.step(message[0]["content"]).reward for env, message in zip(envs, completions, strict=True)]

    class TimingCallback(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            timestamps.append(time.perf_counter())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as temporary_directory:
        settings = trl.GRPOConfig(
            output_dir=temporary_directory,
            use_cpu=not torch.cuda.is_available(),
            bf16=config.dtype == "bfloat16",
            gradient_checkpointing=False,
            beta=0.0,
            num_generations=config.group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=config.groups * config.group_size // micro_batch,
            max_completion_length=config.sampling.max_tokens,
            temperature=config.sampling.temperature,
            learning_rate=config.learning.rate,
            lr_scheduler_type="constant",
            max_steps=steps,
            shuffle_dataset=False,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = datasets.Dataset.from_list(rows)
        trainer = trl.GRPOTrainer(
            model, compute_rewards, settings, data, processing_class=tokenizer, callbacks=[TimingCallback()]
        )
        if config.sampling.ignore_end:
            trainer.eos_token_ids = trainer.generation_config.eos_token_id = [model.config.vocab_size]  # no such token
        trainer.train()
    print(json.dumps({"seconds": [end - begin for begin, end in itertools.pairwise(timestamps)], "tokens": lengths}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
