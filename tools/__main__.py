"""The maintainer's commands. CONTRIBUTING.md shows how they fit together."""

import argparse
from pathlib import Path

from tools import workspace
from tools.check import LINE_BUDGET, check_patch_rules
from tools.common import ForkError
from tools.imports import check_imports
from tools.series import run_series_tests
from tools.submit import submit_pull_requests
from tools.typecheck import check_types
from tools.upgrade import upgrade_fork

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    edit_parser = commands.add_parser("edit", help="open the patches as commits in workspace/")
    edit_parser.add_argument("--only", metavar="NAME", help="open the patch of this pull request instead")
    commands.add_parser("save", help="write the commits of workspace/ back to patches/")
    commands.add_parser("check", help="verify the rules for patches and imports")
    series_parser = commands.add_parser("series", help="test each pull request by itself on the pinned wheel")
    series_parser.add_argument("--only", metavar="NAME", help="test only this pull request")
    commands.add_parser("mypy", help="type-check the fork and the pull requests")
    commands.add_parser("upgrade", help="move to another upstream release").add_argument("version")
    submit_parser = commands.add_parser("submit", help="commit and test the pull requests in a Lightning checkout")
    submit_parser.add_argument("checkout", type=Path)
    submit_parser.add_argument("--branch", default="invalid-loss")
    submit_parser.add_argument("--only", metavar="NAME", help="commit only this pull request")
    args = parser.parse_args()

    if args.command == "edit":
        print(f"Change the commits in {workspace.open_workspace(ROOT, args.only)}, then run `make save`.")
    elif args.command == "save":
        workspace.save_workspace(ROOT)
        print("Saved the commits as patches.")
    elif args.command == "check":
        print(f"The patches are current, and change {check_patch_rules(ROOT)} lines of the {LINE_BUDGET} allowed.")
        check_imports(ROOT)
    elif args.command == "series":
        print(*run_series_tests(ROOT, args.only), sep="\n")
    elif args.command == "mypy":
        raise SystemExit(check_types(ROOT))
    elif args.command == "upgrade":
        print(*upgrade_fork(ROOT, args.version), "Now run `make test SLOW=1`.", sep="\n")
    else:
        print(
            f"On the new branch {args.branch}:",
            *submit_pull_requests(ROOT, args.checkout, args.branch, args.only),
            sep="\n  ",
        )


if __name__ == "__main__":
    try:
        main()
    except ForkError as error:
        raise SystemExit(f"error: {error}") from None
