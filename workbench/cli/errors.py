"""The error that a command reports to the user."""


class CommandError(Exception):
    """`main` prints the message without a traceback, and exits with status 1."""
