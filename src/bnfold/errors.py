"""Every error that bnfold raises on purpose."""


class Error(Exception):
    """Base of bnfold's errors. The message names the cause and the next step."""


class InputError(Error):
    """A model, file, example or option cannot be used."""


class CannotRun(InputError):
    """The framework could not run a model, or a part of it, on the given input."""


class VerificationError(Error):
    """A result differed from its original by more than rounding, so it was not returned."""
