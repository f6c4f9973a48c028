"""Construction of a run's manifest, with the hash of every input. No torch, no Ray."""

import hashlib
from pathlib import Path

from learner.model.files import get_model_directory
from learner.weights import ADAPTER_WEIGHTS, Weights, read_adapter, resolve_adapter_directory
from silent_exit.config.run import TINY_MODEL, RunConfig
from silent_exit.environment.config import EnvConfig
from silent_exit.environment.dependencies import find_dependencies
from silent_exit.environment.trial import inspect_environment
from silent_exit.errors import InvalidInputError
from silent_exit.records.inputs import CODE, MODEL, MODEL_REVISION, Input
from silent_exit.records.run import Manifest

_CODE_GLOBS = (
    "actors/**/*.py",
    "learner/**/*.py",
    "silent_exit/*.py",
    "silent_exit/environment/*.py",
    "silent_exit/metrics/*.py",
    "silent_exit/tasks/**/*.py",
)
_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt")


def load_starting_adapter(config: RunConfig) -> Weights | None:
    return read_adapter(resolve_adapter_directory(config.adapter)) if config.adapter else None


def build_manifest(config: RunConfig) -> Manifest:
    """Validate the environment and the adapter. `add_model_hash` completes the result once the model is local."""
    env_spec = inspect_environment(config.env, config.pool.trial_timeout)
    inputs = {} if config.env.is_built_in else _hash_user_environment(config.env)
    for setting, file in config.load_hooks().get_data_files().items():
        inputs[setting] = Input.from_files(f"the {setting} {file}", [file], read_by_episodes=True)
    if (adapter := load_starting_adapter(config)) and adapter.lora:
        if adapter.lora != config.lora:
            raise InvalidInputError(
                f"The adapter {config.adapter} has rank {adapter.lora.rank} and alpha {adapter.lora.alpha:g}. "
                f"Pass --lora.rank {adapter.lora.rank} --lora.alpha {adapter.lora.alpha:g}, or --adapter '' for none."
            )
        digest = hashlib.sha256((resolve_adapter_directory(config.adapter) / ADAPTER_WEIGHTS).read_bytes()).hexdigest()
        inputs["adapter"] = Input(f"the adapter {config.adapter}", digest)
    root = Path(__file__).parents[2]
    code = Input.from_files("silent-exit", (file for pattern in _CODE_GLOBS for file in root.glob(pattern)))
    # The code hash decides only whether a run can be reused: a run resumes under a later release.
    return Manifest(config=config, environment=env_spec, hashes={CODE: code.digest}).with_inputs(inputs)


def _hash_user_environment(env: EnvConfig) -> dict[str, Input]:
    dependencies = find_dependencies(env)
    class_file, root = dependencies.class_file, dependencies.root
    inputs = {"environment": Input.from_files(f"the environment's file {class_file}", [class_file])}
    files_by_path = {path: [path] for path in (dependencies.modules - {class_file}) | dependencies.data_files}
    for path, files in sorted((files_by_path | dependencies.data_directories).items()):
        is_data = path not in dependencies.modules
        # A relative key still matches after the project moves, as it does with every submitted job.
        key = f"file:{path.relative_to(root) if path.is_relative_to(root) else path}"
        inputs[key] = Input.from_files(f"the environment's {'data' if is_data else 'module'} {path}", files, is_data)
    return inputs


def add_model_hash(manifest: Manifest) -> Manifest:
    model = manifest.config.model
    if model == TINY_MODEL:  # the code generates it
        return manifest
    directory, inputs = Path(get_model_directory(model, weights=False)), {}
    if not Path(model).expanduser().is_dir():
        inputs[MODEL_REVISION] = Input(f"the hub revision of the model {model}", directory.name)
    files = [file for file in directory.iterdir() if file.suffix in _MODEL_SUFFIXES and file.is_file()]
    # The driver of a job on a cluster does not download the weights.
    if any(file.suffix == ".safetensors" for file in files):
        inputs[MODEL] = Input.from_files(f"the model {model}", files)
    return manifest.with_inputs(inputs)
