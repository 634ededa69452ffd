"""How a run's training files were written, which decides what a later file leaves open."""

from pydantic import BaseModel


class Conventions(BaseModel):
    """What `Table.conventions` detected in the training files.

    A task stores it, and passes it as `trained` to read any other file. That file's own delimiter, encoding, quotes
    and decimal mark still hold where they are plain to see. `Table.warnings` says where a value was in doubt.
    """

    delimiter: str | None = None
    """None unless all the files were text with the same one."""
    has_quoting: bool = True
    """False for TSV whose quotes are part of the text."""
    misreads_utf8: bool = False
    """Whether UTF-8 was read in another `data.encoding`. Later files must then be garbled in the same way."""
    decimal_marks: dict[str, str | None] = {}
    """The mark of each number column, "point" or "comma". None where the files showed neither, or both."""
    are_marks_guessed: bool = False
    """True for an older run, which stored one mark for all columns."""
