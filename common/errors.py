"""The one error that users see."""


class AuditError(ValueError):
    """A problem that the user can mend. Its message is one line that names the cause."""


def first_line(error: BaseException) -> str:
    """A library's message, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
