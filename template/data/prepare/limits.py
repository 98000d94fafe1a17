"""What one record may be."""

MAX_RECORD = 16 << 20  # characters
MAX_DEPTH = 500  # of lists and objects within each other
MAX_MESSAGES = 2000  # in a chat
NOT_UTF8 = "it is not UTF-8 text; save it as UTF-8, or pass --encoding, such as cp1252"


class BadRecord(Exception):
    """One record that cannot be used. The message says why, and the reader knows where."""


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(NOT_UTF8) from error
    return text


def record_limit() -> str:
    return f"{MAX_RECORD >> 20} Mi characters"
