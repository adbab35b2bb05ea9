"""The `gigamil` command."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gigamil.data.errors import InputError
from gigamil.jobs import STAGES, predict, run

OK, FAULT, BAD_INPUT, SLIDES_LEFT_OUT, INTERRUPTED = 0, 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse gives up on positionals after an option, as in `run c.yaml --until tile a=1`.
    args, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in args or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = [*getattr(args, "overrides", []), *rest]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has µ and ±.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from gigamil.data.paths import store_access

    try:
        with store_access():
            return args.command(args)
    except InputError as error:
        print(f"gigamil: {error}", file=sys.stderr)
        return BAD_INPUT
    except OSError as error:
        print(f"gigamil: {str(error).splitlines()[-1]}; finished work is kept", file=sys.stderr)
        return FAULT
    except KeyboardInterrupt:
        print("gigamil: interrupted; run it again to go on from here", file=sys.stderr)
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gigamil",
        description="From whole-slide images and a label table to cross-validated MIL models.",
        epilog="Exit status: 0 done, 2 bad input, 3 done with slides left out.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    configured = argparse.ArgumentParser(add_help=False)
    configured.add_argument("config", type=Path, metavar="CONFIG", help="the run's YAML file")
    configured.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as train.epochs=50")

    demo = commands.add_parser("demo", help="build a small synthetic cohort and run it")
    demo.add_argument("folder", type=Path, nargs="?", default=Path("demo"), metavar="DIR")
    demo.set_defaults(command=_demo)

    check = commands.add_parser(
        "check", parents=[configured], help="validate all inputs, print the plan"
    )
    check.set_defaults(command=_check)

    running = commands.add_parser("run", parents=[configured], help="tile, embed, select and train")
    running.add_argument("--until", choices=STAGES[:-1], default=STAGES[-1], help="the last stage")
    running.set_defaults(command=_run)

    predicting = commands.add_parser("predict", help="apply a saved model to new slides")
    add = predicting.add_argument
    add("model", metavar="MODEL", help="the folder models/MODEL of a run")
    add("inputs", nargs="+", metavar="INPUT", help="slides, feature files or folders of them")
    add("--out", required=True, metavar="DIR", help="a new folder, or an earlier prediction's")
    add("--heatmaps", action="store_true", help="as pictures, and as GeoJSON for QuPath")
    add("--slide-mpp", type=float, metavar="MPP", help="µm/px of inputs that record none")
    add("--ray", action=argparse.BooleanOptionalAction, help="by default, for many inputs only")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto")
    add("--cpus", type=int, metavar="N", help="cores to use on this machine; by default all")
    predicting.set_defaults(command=_predict)

    init = commands.add_parser("init", help="write a starting config for your files")
    init.add_argument("folder", type=Path, metavar="FOLDER", help="of slides or feature files")
    init.add_argument("table", type=Path, metavar="TABLE", help="with a row per slide")
    init.add_argument("--out", type=Path, default=Path("config.yaml"), metavar="CONFIG")
    init.set_defaults(command=_init)

    compare = commands.add_parser("compare", help="set finished runs side by side")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="a run's output folder or URL")
    compare.add_argument("--out", metavar="CSV", help="also write the paired tests here")
    compare.set_defaults(command=_compare)

    submit = commands.add_parser("submit", parents=[configured], help="run it as a Ray job")
    submit.add_argument("--address", required=True, metavar="URL", help="of Ray's job server")
    submit.set_defaults(command=_submit)

    k8s = commands.add_parser("k8s", parents=[configured], help="print a RayJob manifest")
    k8s.add_argument("--image", required=True, help="built from infra/Dockerfile")
    k8s.set_defaults(command=_k8s)

    clean = commands.add_parser("clean", help="list or remove what no run refers to")
    clean.add_argument("store", metavar="STORE", help="a folder or s3:// URL")
    clean.add_argument("--remove", action="store_true", help="delete what is listed")
    clean.set_defaults(command=_clean)

    doctor = commands.add_parser("doctor", help="check this machine's fast paths")
    doctor.set_defaults(command=_doctor)
    return parser


def _run(args: argparse.Namespace) -> int:
    return _status(run(args.config, args.overrides, until=args.until).left_out)


def _predict(args: argparse.Namespace) -> int:
    options = {
        name: vars(args)[name] for name in ("heatmaps", "slide_mpp", "ray", "device", "cpus")
    }
    return _status(predict(args.model, args.inputs, args.out, **options).left_out)


def _status(left_out: Mapping[str, str]) -> int:
    # Kubernetes would take 3 for a failure, and run the job again.
    return SLIDES_LEFT_OUT if left_out and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ else OK


def _check(args: argparse.Namespace) -> int:
    from gigamil.jobs.check import print_plan
    from gigamil.jobs.config import load_config
    from gigamil.jobs.planning import make_plans
    from gigamil.jobs.terminal import plain_console

    plan, *others = make_plans(load_config(args.config, args.overrides))
    for each in (plan, *others):
        each.check_remaining()
    print_plan(plain_console(), plan, others)
    return SLIDES_LEFT_OUT if plan.left_out else OK


def _demo(args: argparse.Namespace) -> int:
    from gigamil.jobs.demo import build_demo

    config = build_demo(args.folder)
    print(f"Running {config}", flush=True)
    return SLIDES_LEFT_OUT if run(config).left_out else OK


def _init(args: argparse.Namespace) -> int:
    from gigamil.jobs.starter import write_starter

    write_starter(args.folder, args.table, args.out)
    return OK


def _compare(args: argparse.Namespace) -> int:
    from gigamil.jobs.compare import compare_runs

    compare_runs(args.runs, args.out)
    return OK


def _submit(args: argparse.Namespace) -> int:
    from gigamil.jobs.submit import submit

    return submit(args.config, args.overrides, args.address)


def _k8s(args: argparse.Namespace) -> int:
    from gigamil.jobs.k8s import ray_job_manifest

    print(ray_job_manifest(args.config, args.overrides, args.image), end="")
    return OK


def _clean(args: argparse.Namespace) -> int:
    from gigamil.jobs.clean import clean

    clean(args.store, args.remove)
    return OK


def _doctor(_: argparse.Namespace) -> int:
    from gigamil.jobs.doctor import examine

    return OK if examine() else FAULT
