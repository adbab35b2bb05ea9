"""`gigamil submit`: a run as a job on a standing Ray cluster."""

import secrets
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from gigamil.data.errors import Problems
from gigamil.distributed.job_client import Ending, JobClient, JobLost
from gigamil.jobs.carried import carried_text, disk_paths, off_volumes, refuse_secrets
from gigamil.jobs.cli import BAD_INPUT, FAULT, INTERRUPTED, OK
from gigamil.jobs.config import Config, load_config

COMMAND_NOT_FOUND = 127


def submit(config_path: Path, overrides: Sequence[str], address: str) -> int:
    """Shows the job's log until it ends, and returns the exit status."""
    config = load_config(config_path, overrides)
    refuse_secrets(config, config_path)
    if config.cluster.volumes:
        Problems(f"{config_path}: {problem}" for problem in off_volumes(config)).raise_any()
    client = JobClient(address)
    # Named here, so that it can be found even if the server's answer never comes.
    job = f"gigamil-{secrets.token_hex(6)}"
    target = f"--address {shlex.quote(client.address)} {job}"
    commands = f"\n  ray job logs --follow {target}\n  ray job stop {target}"
    try:
        client.submit(job, entrypoint(config), config.title)
        _say(f"submitted {job}; Ctrl-C stops watching and leaves it running")
        if not config.cluster.volumes and (paths := disk_paths(config)):
            _say(f"all nodes must share the disk that holds {', '.join(paths)}")
        ending = client.follow(job, lambda text: print(text, end="", flush=True), _say)
    except KeyboardInterrupt:
        _say(f"stopped watching; {job} goes on. To follow it or stop it:{commands}")
        return INTERRUPTED
    except JobLost as why:
        _say(f"lost sight of {job}: {why}. If it is gone, submit again to go on.{commands}")
        return FAULT
    status, verdict = _verdict(ending, config)
    _say(f"{job} {verdict}")
    return status


def entrypoint(config: Config) -> str:
    """For the head's shell. Not a variable of the job, in which Ray would expand `$NAME`."""
    return f"printf %s {shlex.quote(carried_text(config, one_line=True))} | gigamil run /dev/stdin"


def _verdict(ending: Ending, config: Config) -> tuple[int, str]:
    again = "submit it again to go on from its finished work"
    if ending.status == "SUCCEEDED":
        return OK, f"succeeded; its results are in {config.output}"
    if ending.status == "STOPPED":
        return FAULT, f"was stopped; {again}"
    if ending.exit_code == BAD_INPUT:
        return BAD_INPUT, "failed on bad input; the mend is at the end of its log"
    if ending.exit_code == COMMAND_NOT_FOUND:
        return FAULT, "failed: the head has no `gigamil`; run Ray from infra/Dockerfile's image"
    cause = f"exit status {ending.exit_code}" if ending.exit_code else ending.message
    return FAULT, f"failed ({cause}); {again}"


def _say(message: str) -> None:
    print(f"gigamil: {message}", file=sys.stderr, flush=True)
