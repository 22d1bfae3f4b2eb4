"""The build hook and the maintainer's commands. `python -m tools --help` lists the commands."""
