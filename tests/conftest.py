import shutil

import pytest

from tests import commands

STEPS = 24


@pytest.fixture(scope="session")
def user_directory(tmp_path_factory):
    """A working directory with modules and a directory named like ours."""
    directory = tmp_path_factory.mktemp("user")
    for name in ("actors.py", "learner.py"):
        (directory / name).write_text("raise RuntimeError('this is the user’s own module')\n")
    (directory / "configs" / "runs").mkdir(parents=True)
    (directory / "configs" / "runs" / "smoke.toml").write_text("steps = 'not ours'\n")
    (directory / "home").mkdir()
    (directory / "bin").mkdir()
    (directory / "bin" / "bash").symlink_to(shutil.which("bash"))  # Ray starts its workers through it
    return directory


@pytest.fixture(scope="session")
def smoke_run(user_directory):
    """A `smoke` run that nothing disturbed, made with an empty home and no compiler on the path."""
    argv = ("train", "smoke", "--steps", STEPS, "--out", "run", "--checkpoints.keep_every", 10)
    output = commands.run_command(
        *argv, cwd=user_directory, HOME=str(user_directory / "home"), PATH=str(user_directory / "bin")
    )
    (user_directory / "output.txt").write_text(output)
    return user_directory / "run"


@pytest.fixture(scope="session")
def s3():
    """From a prefix to its URI on a real S3 server."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the path")
    from tests.cluster import S3_KEYS, run_s3_server

    with pytest.MonkeyPatch.context() as patch, run_s3_server() as uri:
        for name, value in S3_KEYS.items():
            patch.setenv(name, value)
        yield uri
