"""`silent-exit study`."""

import argparse

from silent_exit import api
from silent_exit.cli.progress import TerminalCallback
from silent_exit.cli.report import print_report_summary
from silent_exit.cli.settings import add_settings
from silent_exit.config.loading import list_presets
from silent_exit.errors import InvalidInputError
from silent_exit.text import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("study", metavar="PRESET|FILE", help=f"{', '.join(list_presets('studies'))} or a TOML file")
    add("--out", metavar="DIR", help="the study's directory or s3:// URI; it resumes there")
    add("--base", metavar="RUN_PRESET", help="the run that every arm modifies; default: by hardware")
    add("--seeds", type=int, metavar="N", help="seeds for each arm; raising it extends a study")
    add("--steps", type=int, metavar="N", help="steps for each run")
    add("--pools", type=int, default=1, metavar="N", help="divide the cores or GPUs among N pools")
    add("--plan", action="store_true", help="train nothing: show the runs, the duration and the statistical power")
    add("--step-seconds", type=float, metavar="S", help="for --plan: the duration of a step, if known")
    add("--dashboard", action="store_true", help="start Ray's dashboard with a local Ray")
    add("--wandb", metavar="PROJECT", help="also log each trial to Weights & Biases")
    add("--mlflow", metavar="URI", help="also log each trial to this MLflow tracking URI")
    add_settings(parser)


def run_command(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("base", "seeds", "steps", "pools")}
    options |= {"output_directory": args.out, "overrides": args.settings}
    if args.plan:
        print(escape_control_characters(api.plan_study(args.study, step_seconds=args.step_seconds, **options), "\n"))
        return 0
    if not args.out:
        raise InvalidInputError("Pass a directory for the study as --out, or pass --plan to see what it would do.")
    options |= {"dashboard": args.dashboard, "wandb_project": args.wandb, "mlflow_uri": args.mlflow}
    with TerminalCallback(args.shutdown) as callback:
        result = api.run_study(args.study, callback=callback, **options)
    if result.finished_run_count < result.run_count:
        args.shutdown.print_resume_command(f" with {result.finished_run_count} of {result.run_count} runs finished")
        return int(args.shutdown.exit_code)
    print_report_summary(result.scorecard, args.out)
    return 0
