"""`python -m avsweep.orchestrator`: the command line, as Ray jobs call it."""

from .cli import main

main()
