"""Validation of the output directory and the models before Ray starts, the quickest checks first."""

import importlib.util
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from actors.engines.protocol import VLLM_MISSING_MESSAGE
from actors.runtime import cluster
from learner.model.architecture import check_architecture
from learner.model.files import get_model_directory
from silent_exit.config.run import RunConfig
from silent_exit.errors import ExecutionError, InvalidInputError
from silent_exit.records.storage import Location, PathLike
from silent_exit.redaction import redact_text

# multiprocessing would import the caller's script again, which needs a `__main__` guard that many scripts lack.
_PROMPT_CHECK_SCRIPT = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from silent_exit.namespace import register_packages
register_packages()
from actors.orchestration.prompt_check import main
main()
"""


def resolve_output_directory(path: PathLike) -> Location:
    output_directory = Location.of(path)
    # Ray unpacks a job's working directory under this name, and deletes it when the job ends.
    if not output_directory.remote and "runtime_resources" in Path(output_directory.path).parts:
        raise InvalidInputError(
            f"--out {path} is inside the job's temporary directory, and would vanish with it. "
            "Pass an absolute path on shared storage, or an s3:// URI."
        )
    return output_directory


def check_models(configs: Iterable[RunConfig]) -> None:
    """Check that each model exists, is supported and fits its prompts. A local run downloads its weights here."""
    is_local, configs = cluster.is_local(), list(configs)
    if is_local and any(config.pool.engine == "vllm" for config in configs) and not importlib.util.find_spec("vllm"):
        raise InvalidInputError(VLLM_MISSING_MESSAGE)
    models = dict.fromkeys(config.model for config in configs)
    for model in models:
        check_architecture(get_model_directory(model, weights=False))
    _check_prompts_in_subprocess(configs)
    for model in models if is_local else ():
        if not any(Path(get_model_directory(model)).glob("*.safetensors")):
            raise InvalidInputError(f"model={model} has no weights in the safetensors format.")


def _check_prompts_in_subprocess(configs: list[RunConfig]) -> None:
    """A tokenizer needs transformers, which would load torch into the driver: several seconds, and 600 MB."""
    from actors.orchestration.prompt_check import REJECTION_MARKER

    arguments = pickle.dumps([os.path.abspath(entry) for entry in sys.path]) + pickle.dumps(configs)
    result = subprocess.run([sys.executable, "-P", "-c", _PROMPT_CHECK_SCRIPT], input=arguments, capture_output=True)
    if result.returncode:
        stderr = redact_text(result.stderr.decode(errors="replace"), {"": [config.env.settings for config in configs]})
        if REJECTION_MARKER in stderr:
            raise InvalidInputError(stderr.rpartition(REJECTION_MARKER)[2].strip())
        raise ExecutionError(f"The check of the prompts exited with code {result.returncode}:\n{stderr}")
