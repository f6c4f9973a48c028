# %% [markdown]
# # Train, inspect and fork a run from Python
#
# Run it as a script, or open it as a notebook in Jupytext or VS Code. The `smoke` preset is a tiny random model that
# needs no download. Use `cpu` or `gpu` for a model that can learn the task.

# %%
import tempfile
from pathlib import Path

import polars as pl

import silent_exit

output_directory = Path(tempfile.mkdtemp(prefix="silent-exit-example-"))

# %% Train. The same call resumes an interrupted run.
run = silent_exit.train_run("smoke", output_directory=output_directory / "free", overrides={"steps": 4})
print(run.metrics.select("step", "reward", "wage", "exit_silent", "exit_done"))

# %% What does each way of ending an episode earn?
episodes = run.episodes.filter(pl.col("purpose") == "train")
print(episodes.group_by("stop_reason").agg(pl.len(), pl.col("reward").mean(), pl.col("metrics").struct["idle"].mean()))

# %% Continue from the last checkpoint under a reward that charges for ending without DONE.
fork = silent_exit.fork_run(run.directory, output_directory=output_directory / "sub", overrides={"env.gate": "sub"})
print(fork.metrics.select("step", "reward", "base_score", "exit_silent"))

# %% Evaluate the fork's weights on held-out prompts, and write a report that shows it beside its parent.
evaluation = silent_exit.evaluate_policy(fork.directory, documents=8)
print(evaluation.metrics.filter(pl.col("metric").is_in(["reward", "exit_silent"])))
silent_exit.write_report(fork.directory)
print(f"The report is {fork.directory}/report.html")
