"""The errors that refshard raises on purpose."""


class RefshardError(Exception):
    """Base of every deliberate error. The command line prints it and exits 2."""


class InputError(RefshardError, ValueError):
    """An argument breaks a rule. The message gives the value, the rule and a repair."""


class UnsupportedError(RefshardError, ValueError):
    """The request is well formed, but the modelled torch release refuses it too."""


class UnavailableError(RefshardError):
    """The request cannot run here: a missing package, device or private torch function."""
