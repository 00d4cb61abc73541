"""How a command says no."""


class Refusal(Exception):
    """The command cannot go on, for a reason that fits one line."""
