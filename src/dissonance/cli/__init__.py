"""The command line: the app that gathers each package's commands, and the console that they share."""
