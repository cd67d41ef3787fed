"""Users' text, made safe for a terminal or a log."""


def printable(value: object) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))
