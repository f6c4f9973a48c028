import threading

import pytest

from actors.orchestration.manifest import build_manifest
from silent_exit.config.loading import load_run_layers, resolve_config
from silent_exit.config.run import ResolvedBackend
from silent_exit.errors import ExecutionError, InvalidInputError
from silent_exit.records import lock
from silent_exit.records.checkpoints import find_latest_weights
from silent_exit.records.lock import lock_directory
from silent_exit.records.resume import load_resumable_run
from silent_exit.records.run import Run, read_metrics
from silent_exit.records.storage import Location
from silent_exit.records.tensorboard import TensorBoardWriter
from silent_exit.records.writer import RunWriter, copy_into


@pytest.fixture(params=["local", "s3"])
def directory(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.3)
    monkeypatch.setattr(lock, "LEASE_EXPIRY_SECONDS", 3.0)
    return Location.of(tmp_path / "run" if request.param == "local" else request.getfixturevalue("s3")(tmp_path.name))


def create_manifest(**settings):
    return build_manifest(resolve_config(*load_run_layers("smoke"), {"steps": 9}, settings))


def create_writer(directory, requested):
    return RunWriter(Run(directory, requested, read_metrics(directory)), lambda: None)


def write_steps(writer, count):
    for step in range(count):
        if (step + 1) % writer.run.config.checkpoints.every == 0:
            (writer.get_checkpoint(step + 1) / "weights").write_bytes(b"whole")
        writer.commit_step({"step": step, "reward": 0.5})


def test_a_half_written_checkpoint_and_record_are_recomputed(directory):
    writer = create_writer(directory, create_manifest())
    write_steps(writer, 2)
    (writer.get_checkpoint(3) / "weights").write_bytes(b"ha")
    (directory / "metrics.jsonl").append_bytes(b'{"step": 2, "rew')
    reopened = create_writer(directory, create_manifest())
    assert reopened.step == 2 and not reopened.get_checkpoint(3).list_directory()
    reopened.commit_step({"step": 2})
    assert [record["step"] for record in read_metrics(directory)] == [0, 1, 2]


def test_steps_past_the_latest_checkpoint_are_recomputed(directory):
    requested = create_manifest(**{"checkpoints.every": 3})
    write_steps(create_writer(directory, requested), 5)
    assert create_writer(directory, requested).step == len(read_metrics(directory)) == 3


def test_records_whose_checkpoints_were_deleted_are_not_discarded(directory):
    write_steps(create_writer(directory, create_manifest()), 3)
    (directory / "checkpoints").remove()
    with pytest.raises(InvalidInputError, match="no checkpoint"):
        load_resumable_run(directory, create_manifest())
    assert len(read_metrics(directory)) == 3


def test_checkpoints_whose_records_were_deleted_are_not_discarded(directory):
    write_steps(create_writer(directory, create_manifest()), 3)
    (directory / "metrics.jsonl").remove()
    with pytest.raises(InvalidInputError, match="lacks steps that checkpoint 3 had"):
        load_resumable_run(directory, create_manifest())


def test_what_auto_chose_holds_when_a_run_resumes(directory):
    requested = create_manifest(dtype="auto")
    resolved = requested.model_copy(
        update={"config": requested.config.with_backend(ResolvedBackend("bfloat16", "vllm"))}
    )
    write_steps(create_writer(directory, resolved), 1)
    assert load_resumable_run(directory, create_manifest(dtype="auto", steps=20)).config.backend == ("bfloat16", "vllm")
    with pytest.raises(InvalidInputError, match="dtype = 'bfloat16', not 'float32'"):
        load_resumable_run(directory, create_manifest())


def test_a_run_that_never_made_a_step_may_be_restarted_with_other_settings(directory):
    create_writer(directory, create_manifest())
    assert load_resumable_run(directory, create_manifest(seed=1)) is None


def test_a_killed_runs_weights_are_its_latest_committed_checkpoint_and_not_an_older_export(directory):
    writer = create_writer(directory, create_manifest())
    write_steps(writer, 2)
    writer.export_weights(1)
    (writer.get_checkpoint(3) / "weights").write_bytes(b"ha")
    assert find_latest_weights(directory) == writer.get_checkpoint(2)


def test_a_changed_corpus_is_rejected(directory):
    write_steps(create_writer(directory, create_manifest().model_copy(update={"hashes": {"corpus": "another"}})), 1)
    with pytest.raises(InvalidInputError, match="the corpus .* changed"):
        load_resumable_run(directory, create_manifest())


@pytest.mark.parametrize("remove_checkpoints", [False, True])
def test_a_run_whose_first_metrics_record_is_truncated_is_not_treated_as_new(directory, remove_checkpoints):
    writer = create_writer(directory, create_manifest())
    write_steps(writer, 3)
    writer.export_weights(3)
    (directory / "metrics.jsonl").write_bytes(b'{"step": 0, "rew')
    if remove_checkpoints:
        (directory / "checkpoints").remove()
    with pytest.raises(InvalidInputError, match="metrics.jsonl"):
        load_resumable_run(directory, create_manifest())


def test_a_finished_run_without_checkpoints_is_not_restarted_when_steps_is_raised(directory):
    write_steps(create_writer(directory, create_manifest(steps=3, **{"checkpoints.every": 5})), 3)
    with pytest.raises(InvalidInputError, match="no checkpoint"):
        load_resumable_run(directory, create_manifest(**{"checkpoints.every": 5}))


def test_an_interrupted_copy_is_treated_as_a_new_run(directory):
    with pytest.raises(KeyboardInterrupt), copy_into(directory, create_manifest(), [{"step": 0}]):
        (directory / "checkpoints" / "000009" / "weights").write_bytes(b"copied")
        raise KeyboardInterrupt
    assert load_resumable_run(directory, create_manifest()) is None


def test_only_our_own_temporary_files_are_deleted(directory):
    (directory / "x.zip.partial").write_bytes(b"a download")
    with pytest.raises(InvalidInputError, match="already holds x.zip.partial"):
        load_resumable_run(directory, create_manifest())
    (directory / "run.json.0123abcd.partial").write_bytes(b"{")
    (directory / "tensorboard" / "notes.txt").write_bytes(b"mine")
    create_writer(directory, create_manifest())
    TensorBoardWriter(directory)
    assert directory.list_directory() == ["metrics.jsonl", "run.json", "tensorboard", "x.zip.partial"]
    assert "notes.txt" in (directory / "tensorboard").list_directory()


def test_a_failed_write_leaves_the_previous_contents(directory):
    (directory / "file").write_bytes(b"previous")
    with pytest.raises(TypeError):
        (directory / "file").write_bytes(b"first part", [None])
    assert (directory / "file").read_bytes() == b"previous" and directory.list_directory() == ["file"]


def test_a_writer_that_lost_its_lease_writes_and_deletes_nothing(directory):
    def check_lease():
        if read_metrics(directory):
            raise ExecutionError("taken over")

    writer = RunWriter(Run(directory, create_manifest(), []), check_lease)
    write_steps(writer, 1)
    for write in (
        lambda: writer.write_episodes([]),
        writer.begin_checkpoint,
        lambda: writer.export_weights(1),
        lambda: writer.prune_checkpoints([]),
    ):
        with pytest.raises(ExecutionError, match="taken over"):
            write()
    assert (
        directory.list_directory() == ["checkpoints", "metrics.jsonl", "run.json"]
        and writer.get_checkpoint(1).list_directory()
    )


def test_a_directory_has_one_writer_at_a_time(directory):
    errors = []

    def second():
        with pytest.raises(InvalidInputError, match="Another command") as error, lock_directory(directory):
            pass
        errors.append(error)

    with lock_directory(directory) as check:
        thread = threading.Thread(target=second)
        thread.start()
        thread.join()
        check()
    assert errors
    with lock_directory(directory) as check:
        check()


@pytest.mark.parametrize("directory", ["s3"], indirect=True)
def test_a_dead_holders_lease_expires_and_a_holder_that_lost_its_lease_stops(directory):
    (directory / lock.LOCK_FILE).write_bytes(b"dead")
    with lock_directory(directory) as check:
        (directory / lock.LOCK_FILE).write_bytes(b"usurper")
        with pytest.raises(ExecutionError, match="taken over"):
            check()
