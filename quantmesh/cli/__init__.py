"""The command line: its commands, flags, reports and mesh files."""
