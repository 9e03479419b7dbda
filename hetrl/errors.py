"""The errors that HetRL raises on purpose."""


class HetRLError(Exception):
    """A failure that the user can act on. Its text is the whole message."""


class InputError(HetRLError, ValueError):
    """A mistake in a spec, a plan or an option.

    `problem` gives the value and the remedy, `field` is a path such as `nodes[0].gpu`, and `source`
    names the file or document that holds it.
    """

    def __init__(self, problem: str, field: str = "", source: str = "") -> None:
        super().__init__(problem, field, source)
        self.problem = problem
        self.field = field
        self.source = source

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source, self.field, self.problem) if part)


class NoFitError(HetRLError):
    """No plan was found within memory, and any limit on its step. `proven` says whether there can be none."""

    proven = False


class RunError(HetRLError):
    """The cluster could not take a run, or could not finish it."""
