"""`python -m attnkit.cli.bench`, which is `attnkit bench`."""

import typer

from attnkit.cli.bench.command import bench

if __name__ == "__main__":
    typer.run(bench)
