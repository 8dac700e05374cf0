"""The use cases behind the commands: run, submit, report, clean and estimate."""
